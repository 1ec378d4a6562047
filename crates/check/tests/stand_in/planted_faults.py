"""Breaks each of the stand-in's rules, and checks that it says so. Each fault has a control that differs in one thing, and passes.

It runs under scripts/with-stand-in.
"""

import ctypes as c
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

P, N = c.c_void_p, c.c_size_t
GRANULE = 2 << 20
SOURCE = b"""
extern "C" __global__ void act(volatile unsigned* flag, unsigned* data, int what) {
  auto await = [&](unsigned value) { while (*flag != value) __nanosleep(1); };
  auto put = [](unsigned* to, unsigned value) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" :: "l"((unsigned long long)to), "r"(value));
  };
  switch (what) {
    case 0: *data = 1; break;
    case 1: atomicAdd(data, 1); break;
    case 2: atomicAdd_system(data, 1); break;
    case 3: await(1); break;
    case 4: case 5:
      *data = 1;
      if (what == 5) asm volatile("fence.release.sys;" ::: "memory");
      *flag = 1;
      await(2);
      break;
    case 6: case 7:
      await(1);
      if (what == 7) asm volatile("fence.acquire.sys;" ::: "memory");
      *flag = 1 + *data;
      break;
    case 8: atomicAdd(data, 1); while (*(volatile unsigned*)data < gridDim.x) __nanosleep(1); break;
    case 9: for (int turn = 0; turn < 30000; ++turn) *flag; break;
    case 10: case 11:
      for (unsigned round = 1; round <= 200; await(round++)) {
        put(data, round);
        if (what == 11) asm volatile("fence.release.sys;" ::: "memory");
        put(data + 2, round);
      }
      break;
    case 12:
      for (unsigned round = 1; round <= 200; put((unsigned*)flag, round++)) {
        while (((volatile unsigned*)data)[2] != round) __nanosleep(1);
        data[4] += *(volatile unsigned*)data != round;
      }
      break;
    case 15: case 16:
      if (threadIdx.x) await(1);
      else if (__nanosleep(1), __nanosleep(1), what == 16) *flag = 1;
      __builtin_amdgcn_sched_barrier(0);
      *flag = 1;
      break;
    case 13: case 14: {
      unsigned sum;
      if (what == 14) asm volatile("fence.proxy.alias;" ::: "memory");
      asm volatile("multimem.ld_reduce.relaxed.sys.global.add.u32 %0, [%1];" : "=r"(sum) : "l"((unsigned long long)data));
    }
  }
}
"""
STORE, GPU_ATOMIC, SYSTEM_ATOMIC, AWAIT, SEND, RELEASE_AND_SEND, RECEIVE, ACQUIRE_AND_RECEIVE, MEET, POLL = range(10)
PUT_TWO, PUT_TWO_IN_ORDER, COUNT_STALE, REDUCE, FENCE_AND_REDUCE = range(10, 15)
SIGNAL_AFTER_THE_WAIT, SIGNAL_BEFORE_THE_WAIT = range(15, 17)

Fault = Callable[[bool], object]
FAULTS: dict[str, tuple[str, str, Fault]] = {}


def breaks(rule: str, machine: str = "", control: str | None = None) -> Callable[[Fault], Fault]:
    """The function takes whether to break the rule. The control may be another machine instead."""

    def enter(fault: Fault) -> Fault:
        FAULTS[fault.__name__] = (rule, f"{machine}|{machine if control is None else control}", fault)
        return fault

    return enter


def cu(name: str, *arguments: object) -> None:
    code = getattr(c.CDLL("libcuda.so.1"), name)(*arguments)
    assert code == 0, f"{name} gave {code}"


def made(name: str, *arguments: object) -> c.c_void_p:
    cu(name, c.byref(handle := P()), *arguments)
    return handle


def image() -> bytes:
    nvrtc, program, path = c.CDLL("libnvrtc.so.13"), P(), c.create_string_buffer(4096)
    nvrtc.nvrtcCreateProgram(c.byref(program), SOURCE, b"act.cu", 0, None, None)
    nvrtc.nvrtcCompileProgram(program, 1, (c.c_char_p * 1)(b"-arch=sm_90"))
    nvrtc.nvrtcGetCUBIN(program, path)
    return path.value


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self.context = made("cuDevicePrimaryCtxRetain", ordinal)
        self.enter()
        self.kernel = made("cuModuleGetFunction", made("cuModuleLoadData", image()), b"act")
        self.stream, self.flag, self.data = made("cuStreamCreate", 1), made("cuMemAlloc_v2", N(4)), made("cuMemAlloc_v2", N(32))

    def enter(self) -> None:
        cu("cuCtxSetCurrent", self.context)

    def reach(self, peer: "Gpu") -> None:
        self.enter()
        cu("cuCtxEnablePeerAccess", peer.context, 0)

    def launch(self, what: int, flag: c.c_void_p, data: c.c_void_p, blocks: int = 1, threads: int = 1) -> None:
        self.enter()
        arguments = (flag, data, c.c_int(what))
        pointers = (P * 3)(*map(c.addressof, arguments))
        cu("cuLaunchKernel", self.kernel, blocks, 1, 1, threads, 1, 1, 0, self.stream, pointers, None)

    def run(self, what: int, at: c.c_void_p, blocks: int = 1) -> None:
        self.launch(what, at, at, blocks)
        cu("cuStreamSynchronize", self.stream)


def connected() -> tuple[Gpu, Gpu]:
    first, second = Gpu(0), Gpu(1)
    first.reach(second)
    return first, second


def create(is_shareable: bool, size: int = GRANULE) -> c.c_void_p:
    return made("cuMemCreate", N(size), (c.c_int * 8)(1, is_shareable, 1, 0), N(0))


def mapped(memory: c.c_void_p, user: int) -> c.c_void_p:
    start = made("cuMemAddressReserve", N(GRANULE), N(0), None, N(0))
    cu("cuMemMap", start, N(GRANULE), N(0), memory, N(0))
    cu("cuMemSetAccess", start, N(GRANULE), (c.c_int * 3)(1, user, 3), N(1))
    return start


@breaks("contexts")
def a_kernel_on_another_contexts_stream(does: bool) -> None:
    first, second = Gpu(0), Gpu(1)
    second.stream = first.stream if does else second.stream
    second.run(STORE, second.data)


@breaks("contexts")
def an_event_on_another_contexts_stream(does: bool) -> None:
    first, second = Gpu(0), Gpu(1)
    cu("cuEventRecord", made("cuEventCreate", 0), (first if does else second).stream)


@breaks("contexts")
def an_allocation_without_a_context(does: bool) -> None:
    cu("cuCtxSetCurrent", None if does else Gpu(0).context)
    made("cuMemAlloc_v2", N(4))


@breaks("contexts")
def a_context_that_stays_pushed(does: bool) -> None:
    cu("cuCtxPushCurrent_v2", Gpu(0).context)
    if not does:
        cu("cuCtxPopCurrent_v2", None)


@breaks("access")
def peer_access_that_goes_the_other_way(does: bool) -> None:
    first, second = connected()
    second.run(STORE, first.data) if does else first.run(STORE, second.data)


@breaks("access")
def a_peers_pool(does: bool) -> None:
    first, second = connected()
    first.run(STORE, made("cuMemAllocAsync", N(4), (second if does else first).stream))


@breaks("access")
def a_mapping_that_is_open_to_another(does: bool) -> None:
    Gpu(1).run(STORE, mapped(create(False), 0 if does else 1))


@breaks("access")
def a_fill_of_closed_memory(does: bool) -> None:
    first, second = Gpu(0), Gpu(1)
    cu("cuMemsetD8Async", (first if does else second).data, 0, N(4), second.stream)


@breaks("lying link", "link=lying", control="link=pcie")
def a_store_over_a_link_that_lies(_: bool) -> None:
    first, second = connected()
    first.run(STORE, second.data)


@breaks("virtual memory")
def an_export_that_was_not_asked_for(does: bool) -> None:
    cu("cuMemExportToShareableHandle", c.byref(c.c_int()), create(not does), 1, N(0))


@breaks("virtual memory")
def part_of_a_granule(does: bool) -> None:
    create(False, GRANULE // 2 if does else GRANULE)


@breaks("atomics", "link=pcie", control="link=nvlink")
def an_atomic_over_pcie(_: bool) -> None:
    first, second = connected()
    first.run(SYSTEM_ATOMIC, second.data)


@breaks("atomics")
def an_atomic_of_too_small_a_scope(does: bool) -> None:
    first, second = connected()
    first.run(GPU_ATOMIC if does else SYSTEM_ATOMIC, second.data)


@breaks("polling")
def a_poll_of_a_peer(does: bool) -> None:
    first, second = connected()
    first.run(POLL, (second if does else first).flag)


def pass_on(send: int, receive: int) -> None:
    first, second = connected()
    second.launch(receive, second.flag, second.data)
    # A block that starts after the store needs no acquire.
    time.sleep(1)
    first.launch(send, second.flag, second.data)
    cu("cuStreamSynchronize", second.stream)


@breaks("release")
def a_flag_that_overtakes_its_data(does: bool) -> None:
    pass_on(SEND if does else RELEASE_AND_SEND, ACQUIRE_AND_RECEIVE)


@breaks("late stores")
def two_stores_that_are_trusted_to_keep_their_order(does: bool) -> None:
    first, second = connected()
    second.reach(first)
    second.launch(COUNT_STALE, first.flag, second.data)
    first.launch(PUT_TWO if does else PUT_TWO_IN_ORDER, first.flag, second.data)
    cu("cuStreamSynchronize", second.stream)
    # This rule only makes the result wrong, as hardware would.
    assert c.cast(second.data, c.POINTER(c.c_uint))[4] == 0, "breach of the rule `late stores`"


@breaks("acquire")
def data_that_may_be_stale(does: bool) -> None:
    pass_on(RELEASE_AND_SEND, RECEIVE if does else ACQUIRE_AND_RECEIVE)


@breaks("implicit waits", "patience=1")
def a_load_behind_a_waiting_kernel(does: bool) -> None:
    first, second = Gpu(0), Gpu(1)
    first.launch(AWAIT, first.flag, first.data)
    (first if does else second).enter()
    made("cuModuleLoadData", image())


@breaks("residency", "multiprocessors=1 patience=1")
def more_waiting_blocks_than_fit(does: bool) -> None:
    gpu = Gpu(0)
    gpu.run(MEET, gpu.data, 5 if does else 4)


@breaks("hardware queues", "patience=2")
def a_kernel_behind_another_streams_wait(does: bool) -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1" if does else "2"
    gpu = Gpu(0)
    gpu.launch(AWAIT, gpu.flag, gpu.data)
    cu("cuEventRecord", made("cuEventCreate", 0), gpu.stream)
    gpu.stream = made("cuStreamCreate", 1)
    gpu.run(STORE, gpu.flag)


@breaks("captures")
def an_event_of_another_threads_capture(does: bool) -> None:
    gpu, event = Gpu(0), made("cuEventCreate", 0)
    cu("cuStreamBeginCapture_v2", gpu.stream, 2)
    cu("cuEventRecord", event, gpu.stream)
    if not does:
        cu("cuStreamEndCapture", gpu.stream, c.byref(P()))
    ThreadPoolExecutor().submit(cu, "cuEventDestroy_v2", event).result()


@breaks("leaks", "leaks=0")
def a_handle_that_is_never_released(does: bool) -> None:
    memory = create(False)
    if not does:
        cu("cuMemRelease", memory)


@breaks("capture modes")
def a_mode_that_is_not_put_back(does: bool) -> None:
    mode = c.c_int(2)
    for _ in range(1 if does else 2):
        cu("cuThreadExchangeStreamCaptureMode", c.byref(mode))


@breaks("capture modes")
def an_allocation_in_a_strict_capture(does: bool) -> None:
    cu("cuStreamBeginCapture_v2", Gpu(0).stream, 0 if does else 2)
    made("cuMemAlloc_v2", N(4))


@breaks("multicast")
def a_gpu_that_is_added_twice(does: bool) -> None:
    Gpu(0)
    group = made("cuMulticastCreate", (N * 4)(2, GRANULE, 0, 0))
    cu("cuMulticastAddDevice", group, 0)
    cu("cuMulticastAddDevice", group, 0 if does else 1)


@breaks("multicast")
def a_load_through_the_switch_with_no_alias_fence(does: bool) -> None:
    gpu, group = Gpu(0), made("cuMulticastCreate", (N * 4)(1, GRANULE, 0, 0))
    cu("cuMulticastAddDevice", group, 0)
    cu("cuMulticastBindAddr", group, N(0), mapped(create(False), 0), N(GRANULE), N(0))
    gpu.run(REDUCE if does else FENCE_AND_REDUCE, mapped(group, 0))


@breaks("kernels")
def a_kernel_for_a_real_gpu(does: bool) -> None:
    gpu = Gpu(0)
    gpu.kernel = made("cuModuleGetFunction", made("cuModuleLoadData", b"\x7fELF" if does else image()), b"act")
    gpu.run(STORE, gpu.data)


HIP = Path(os.environ["ROCM_PATH"]) / "lib/libamdhip64.so"


@breaks("lockstep", "patience=1")
def a_thread_waits_for_another_of_its_wave(does: bool) -> None:
    gpu = Gpu(0)
    gpu.launch(SIGNAL_AFTER_THE_WAIT if does else SIGNAL_BEFORE_THE_WAIT, gpu.flag, gpu.data, threads=2)
    cu("cuStreamSynchronize", gpu.stream)


@breaks("coherence")
def amd_gpus_share_ordinary_memory(does: bool) -> None:
    hip, uncached = c.CDLL(str(HIP)), P()
    first, second = connected()
    assert hip.hipInit(0) == hip.hipSetDevice(1) == hip.hipExtMallocWithFlags(c.byref(uncached), N(4), 3) == 0
    first.run(STORE, second.data if does else uncached)


def is_caught(name: str) -> bool:
    rule, machines, _ = FAULTS[name]
    if rule == "coherence" and not HIP.exists():
        print(f"{name} ... skipped, for lack of HIP's headers")
        return True
    faulty, control = (
        subprocess.run(
            [sys.executable, __file__, name, does],
            env={**os.environ, "STAND_IN_MACHINE": f"gpus=2 {machine}"},
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )
        for does, machine in zip(["yes", ""], machines.split("|"))
    )
    is_right = f"breach of the rule `{rule}`" in faulty.stderr and faulty.returncode != 0 and control.returncode == 0
    print(f"{name} ... ok" if is_right else f"{name} ... FAILED\n{faulty.stderr}{control.stderr}", flush=True)
    return is_right


if len(sys.argv) > 1:
    FAULTS[sys.argv[1]][2](bool(sys.argv[2]))
else:
    with ThreadPoolExecutor(4) as pool:
        sys.exit(not all(list(pool.map(is_caught, FAULTS))))
