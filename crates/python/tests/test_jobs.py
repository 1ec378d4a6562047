"""Whole programs, as the installed package runs them."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ranks import LIMIT

import tutti

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(ranks, *arguments, port=None, flags=()):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}", f"--nproc-per-node={ranks}", *flags]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, Path(__file__).with_name("job.py"), *arguments]


def output_of(*command):
    run = subprocess.run(command, check=False, capture_output=True, text=True, timeout=LIMIT)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_ddp_and_fsdp2_follow_one_process_and_repeat_their_bits(device):
    first, second = (re.findall(r"digest \w{64}", output_of(*torchrun(4, device))) for _ in range(2))
    assert len(first) == 1 and first == second
    # Processes that take turns on a GPU would spend a time slice on each step between hosts.
    if device == "cpu" or "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        assert re.findall(r"digest \w{64}", on_two_hosts(device)) == first


def on_two_hosts(device):
    """Two launchers pose as hosts of three ranks and of one."""
    port = free_port()

    def host(number, ranks):
        flags = ["--nnodes=2", f"--node-rank={number}"]
        return output_of("env", f"TUTTI_HOST_ID={number}", *torchrun(ranks, device, port=port, flags=flags))

    with ThreadPoolExecutor() as pool:
        return "".join(pool.map(host, [0, 1], [3, 1]))


def test_ctrl_c_leaves_nothing_behind():
    def of_the_job():
        def has_mark(process):
            try:
                return mark.encode() in (process / "environ").read_bytes()
            except OSError:
                return False

        return [int(process.name) for process in Path("/proc").glob("[0-9]*") if has_mark(process)]

    mark, files = tutti.unique_id().hex(), set(os.listdir("/dev/shm"))
    job = subprocess.Popen(
        torchrun(2, "cpu", "--stall"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"JOB_MARK": mark},
        text=True,
    )
    try:
        assert any("stalled" in line for line in job.stdout)
        time.sleep(0.5)
        job.send_signal(signal.SIGINT)
        # torchrun kills a rank that does not answer, and then this would be missing.
        assert "[rank1]: KeyboardInterrupt" in job.communicate(timeout=LIMIT)[0] and job.returncode != 0
        deadline = time.monotonic() + 30
        while of_the_job() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert of_the_job() == [] and set(os.listdir("/dev/shm")) <= files
    finally:
        for process in of_the_job():
            os.kill(process, signal.SIGKILL)


def test_the_package_brings_the_command_and_the_drop_in():
    assert tutti.__version__ in output_of(BIN / "tutti", "--version")
    program = """if True:
        import array, ctypes, sys, tutti
        tutti.Communicator.from_env().all_reduce(data := array.array("i", [1]))
        sys.stdout.write(f"{data[0]} {ctypes.CDLL(None).ncclGetVersion(ctypes.byref(ctypes.c_int()))} {'torch' in sys.modules},")"""
    assert output_of(BIN / "tutti", "run", "--nccl", "-n", "2", "--", sys.executable, "-c", program) == "2 0 False," * 2


def test_importing_torch_loads_nothing_and_an_exit_waits_for_no_call():
    program = """if True:
        import sys, torch, torch.distributed as dist
        assert "tutti" in dist.Backend.backend_list and "tutti" not in sys.modules
        dist.init_process_group("tutti", store=dist.HashStore(), rank=0, world_size=1)
        dist.irecv(torch.ones(1))"""
    output_of(sys.executable, "-c", program)
