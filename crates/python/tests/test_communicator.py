"""`tutti.Communicator`, against NumPy."""

import array
import doctest
import gc
import mmap
import os
import pickle
import resource
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from ranks import in_processes, wait_until

import tutti

REDUCERS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def numbers(rank, *shape, dtype="float32"):
    return np.random.default_rng(rank).integers(0, 6, shape).astype(dtype)


class Guarded:
    """A poisoned output between guards."""

    def __init__(self, *shape):
        self.whole = np.full(np.prod(shape, dtype=int) + 2, -7, "float32")
        self.array = self.whole[1:-1].reshape(shape)

    def holds(self, expected):
        return np.array_equal(self.whole, [-7, *np.ravel(expected), -7])


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = lambda stream=None: inner.__dlpack__(), inner.__dlpack_device__


def test_the_modules_example():
    assert doctest.testmod(tutti) == (0, 3)


@pytest.mark.parametrize("dtype", [*INTEGERS, "float16", "float32", "float64", "bool", "complex64", "complex128"])
def test_every_type_and_operator(dtype):
    ops = {"sum": np.add} if "complex" in dtype else REDUCERS if "float" in dtype else REDUCERS | BITWISE
    inputs = [numbers(rank, 5, 7, dtype=dtype) for rank in range(3)]
    inputs = [input * (1 + 2j) for input in inputs] if "complex" in dtype else inputs

    def body(comm):
        for op, reducer in ops.items():
            output = np.ones_like(inputs[0])
            comm.all_reduce(inputs[comm.rank], output, op=op)
            assert np.array_equal(output, reducer.reduce(inputs, dtype=dtype)), op

    tutti.spawn(3, body)


@pytest.mark.parametrize("rows", [0, 1, 30_001])
def test_every_collective(rows):
    whole = [numbers(rank, 3 * rows, 2) for rank in range(3)]
    shards = [np.split(input, 3) for input in whole]

    def body(comm):
        me, own = comm.rank, whole[comm.rank].copy()

        def gives(expected, call, *arguments, **keywords):
            output = Guarded(*np.shape(expected))
            call(*arguments, output.array, **keywords)
            assert output.holds(expected) and np.array_equal(own, whole[me]), call

        gives(sum(whole), comm.all_reduce, own)
        gives(sum(whole) / np.float32(3), comm.all_reduce, own, op="average")
        gives(whole[1] + 2 * whole[2], comm.all_reduce, own, scale=np.float32([me]))
        gives(sum(whole) if me == 1 else np.full_like(own, -7), comm.reduce, own, root=1)
        gives(np.concatenate(whole), comm.all_gather, own)
        gives(np.concatenate(whole) if me == 2 else np.full_like(own, -7), comm.gather, own, root=2)
        gives(shards[1][me], comm.scatter, own if me == 1 else None, root=1)
        gives(np.max([shard[me] for shard in shards], 0), comm.reduce_scatter, own, op="max")
        gives(np.concatenate([shard[me] for shard in shards]), comm.all_to_all, own)
        comm.broadcast(own, root=2)
        assert np.array_equal(own, whole[2])
        comm.reduce(own, root=0)
        assert np.array_equal(own, whole[2] * (3 if me == 0 else 1))

    tutti.spawn(3, body)


def test_uneven_calls_count_rows():
    counts = np.array([[1, 0, 4], [2, 2, 0], [0, 3, 1]])
    inputs = [numbers(rank, counts[rank].sum(), 3) for rank in range(3)]
    shards = [np.split(inputs[rank], np.cumsum(counts[rank])[:-1]) for rank in range(3)]

    def body(comm):
        me, expected = comm.rank, np.concatenate([of_rank[comm.rank] for of_rank in shards])
        listed, counted, received = Guarded(*expected.shape), Guarded(*expected.shape), np.full(3, -1)
        comm.all_to_all(inputs[me], listed.array, send_counts=counts[me], receive_counts=counts[:, me])
        comm.all_to_all_counted(inputs[me], counted.array, send_counts=counts[me], receive_counts=received)
        assert listed.holds(expected) and counted.holds(expected) and np.array_equal(received, counts[:, me])
        gathered, share = Guarded(13, 3), Guarded(counts[0, me], 3)
        comm.all_gather(inputs[me], gathered.array, counts=counts.sum(1))
        comm.reduce_scatter(numbers(me, 5, 3), share.array, counts=counts[0])
        assert gathered.holds(np.concatenate(inputs))
        assert share.holds(np.split(sum(numbers(rank, 5, 3) for rank in range(3)), [1, 1])[me])

    tutti.spawn(3, body)


def test_transfers():
    def body(comm):
        got, peer = np.zeros(100_000, "float32"), 1 - comm.rank
        comm.exchange([(numbers(comm.rank, len(got)), peer)], [(got, peer)])
        assert np.array_equal(got, numbers(peer, len(got)))
        text = bytearray(5)
        comm.send(b"hello", 1) if comm.rank == 0 else comm.receive(text, 0)
        return text

    assert tutti.spawn(2, body) == [bytes(5), b"hello"]


@pytest.mark.parametrize(
    "wrap",
    [
        memoryview,
        np.ctypeslib.as_ctypes,
        OnlyDLPack,
        OldDLPack,
        torch.from_numpy,
        lambda x: torch.from_numpy(x).requires_grad_(),
    ],
)
def test_arrays_of_any_library_are_used_where_they_lie(wrap):
    def body(comm):
        data, alone = numbers(comm.rank, 4, 3), np.array(comm.rank + 1.0)
        comm.all_reduce(wrap(data))
        comm.all_reduce(wrap(alone))
        assert np.array_equal(data, numbers(0, 4, 3) + numbers(1, 4, 3)) and alone == 3

    tutti.spawn(2, body)


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_arrays_that_are_not_contiguous(library):
    def body(comm):
        data, output = numbers(comm.rank, 4, 6), np.full((3, 8), -7, "float32")
        comm.all_reduce(library(data)[:, ::2].T, library(output)[:, 1::2])
        assert np.array_equal(output[:, 1::2], (numbers(0, 4, 6) + numbers(1, 4, 6))[:, ::2].T)
        assert np.all(output[:, ::2] == -7)

    tutti.spawn(2, body)


def test_pytorchs_own_types_and_lazy_views(device):
    def body(comm):
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
            data = torch.tensor([1.0, 2.0 + comm.rank]).to(dtype).to(device)
            comm.all_reduce(data)
            assert data.float().tolist() == [2, 5]
        data = torch.tensor([1 + 2j], device=device)
        comm.all_reduce(data.conj() if comm.rank else data)
        assert data.tolist() == [2]
        comm.all_reduce(torch.tensor([3j], device=device).conj().imag, total := torch.zeros(1, device=device))
        assert total.tolist() == [-6]

    in_processes(1, lambda _: tutti.spawn(2, body))


def test_other_plain_types_are_copied():
    def body(comm):
        records = np.array([(comm.rank, b"Ok")], [("Order", ">i2"), ("text", "S3")])
        comm.all_gather(records, gathered := np.zeros(2, records.dtype))
        comm.broadcast(text := b"root" * 100_000 if comm.rank == 0 else bytearray(400_000), root=0)
        return gathered.tolist(), text == b"root" * 100_000

    assert tutti.spawn(2, body) == [([(0, b"Ok"), (1, b"Ok")], True)] * 2


def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")

    def body(comm):
        with cupy.cuda.Stream(non_blocking=True):
            data = cupy.asarray(numbers(comm.rank, 1000, 4)) * 2
            comm.all_reduce(data)
            comm.all_reduce(data[:, 1])
            assert np.array_equal(data.get(), (numbers(0, 1000, 4) + numbers(1, 1000, 4)) * [2, 4, 2, 2])

    in_processes(1, lambda _: tutti.spawn(2, body))


def test_symmetric_memory_has_peers_and_outlives_its_communicator():
    id = tutti.unique_id()

    def body(rank):
        with tutti.Communicator.join(id, rank, 3) as comm:
            shared = comm.symmetric((2, 3), np.int32)
            own, following = np.from_dlpack(shared), torch.from_dlpack(shared.peer((rank + 1) % 3))
            assert (shared.shape, shared.dtype, own.dtype) == ((2, 3), "int32", np.int32) and not own.any()
            assert shared.pointers[rank] == own.ctypes.data and shared.pointers[(rank + 1) % 3] == following.data_ptr()
            comm.barrier()
            following[1] = rank + 1
            comm.barrier()
            assert own.tolist() == [[0] * 3, [(rank - 1) % 3 + 1] * 3]
            comm.all_reduce(shared)
            assert torch.utils.dlpack.from_dlpack(comm.symmetric(4, torch.bfloat16).__dlpack__()).dtype == torch.bfloat16
        del shared, following, comm
        gc.collect()
        assert own.tolist() == [[0] * 3, [6] * 3]

    in_processes(3, body)


def test_split_shrink_and_grow():
    id, newcomer = tutti.unique_id(), tutti.unique_id()

    def total(comm, value):
        comm.all_reduce(data := array.array("q", [value]))
        return data[0]

    def body(rank):
        if rank == 3:
            assert total(tutti.Communicator.join(newcomer, 2, 3), 100) == 102
            return
        comm = tutti.Communicator.join(id, rank, 3)
        part = comm.split(None if rank == 1 else -5, -rank)
        assert part is None if rank == 1 else (part.parent_ranks, total(part, rank)) == ([2, 0], 2)
        assert total(comm.duplicate(), 1) == 3
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tutti.RankDiedError, match="rank 1") as failure:
            comm.barrier()
        assert failure.value.ranks == pickle.loads(pickle.dumps(failure.value)).ranks == (1,)
        comm = comm.shrink()
        assert comm.parent_ranks == [0, 2] and total(comm.grow(newcomer, 3), rank) == 102

    in_processes(4, body, [0, -9, 0, 0])


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def freed_view():
    view = torch.ones(100)[98:]
    view.untyped_storage().resize_(0)
    return view


BAD_VALUES = {
    "`output` is read-only": lambda c: c.all_reduce(ones(2), np.frombuffer(bytes(8), "float32")),
    "`input` is read-only": lambda c: c.all_reduce(OnlyDLPack(np.frombuffer(bytes(8), "float32"))),
    "`data` is read-only": lambda c: c.receive(b"no", 1),
    r"`output` has the shape \[3, 2\], but `input` has \[2, 3\]": lambda c: c.all_reduce(ones(2, 3), ones(3, 2)),
    "`output` has 3 elements, but needs the 2 of `input` for each of 2": lambda c: c.all_gather(ones(2), ones(3)),
    "`input` has 3 elements, but needs": lambda c: c.reduce_scatter(ones(3), ones(2)),
    "`input` has 3 rows, which 2 ranks cannot share": lambda c: c.all_to_all(ones(3), ones(3)),
    "`output` has 4 elements, but `input` has 2": lambda c: c.all_to_all(ones(2), ones(4)),
    r"`send_counts` is \[1, 2\], but must divide the 2 rows": lambda c: c.all_to_all(ones(2), ones(2), send_counts=[1, 2]),
    "`counts` is -1": lambda c: c.all_gather(ones(2), ones(1), counts=[2, -1]),
    "`input` has the shape .* not this rank's entry": lambda c: c.all_gather(ones(2), ones(3), counts=[1, 2]),
    "`send_counts` must have an int64": lambda c: c.all_to_all_counted(
        ones(2), ones(2), send_counts=ones(2), receive_counts=ones(2, dtype="int64")
    ),
    "`output` is needed, since Tutti cannot make a bytes": lambda c: c.gather(b"ab", root=0),
    "`root` is 2, but the ranks are 0 to 1": lambda c: c.broadcast(ones(2), root=2),
    "`to` is -1": lambda c: c.send(ones(2), -1),
    "`op` is wrong: .*product": lambda c: c.all_reduce(ones(2), op="times"),
    "`scale` is for sums": lambda c: c.all_reduce(ones(2), scale=ones(2)),
    "`input` is on the device meta": lambda c: c.all_reduce(torch.ones(2, device="meta")),
    "`input` is on the host, so the call takes no `stream`": lambda c: c.all_reduce(ones(2), stream=0),
    "`input` is not contiguous": lambda c: c.all_reduce(OnlyDLPack(ones(4)[::2])),
    "partly overlap": lambda c: c.all_reduce((x := ones(4))[1:], x[:-1]),
    "`receives` has an array that overlaps": lambda c: c.exchange([(x := ones(4), 1)], [(x[3:], 1)]),
    "`shape` is more than": lambda c: c.symmetric([1 << 40] * 2, "int8"),
    "`id` is not": lambda c: c.join(b"name", 0, 1),
    "`timeout` is NaN": lambda c: c.local(1, timeout=float("nan")),
}
BAD_TYPES = {
    "`input` is a list": lambda c: c.all_reduce([1, 2]),
    "`input` holds references to objects": lambda c: c.all_gather(ones(1, dtype=object), ones(2, dtype=object)),
    "`input` has a type that Tutti can only copy": lambda c: c.all_reduce(ones(2, dtype=">f4")),
    "`input` has float32, for which there is no xor": lambda c: c.all_reduce(ones(2), op="xor"),
    "`input` has complex64, for which there is no max": lambda c: c.all_reduce(ones(2, dtype="complex64"), op="max"),
    "`output` has int32, but `input` has float32": lambda c: c.all_reduce(ones(2), ones(2, dtype="int32")),
    "`input` has no plain memory": lambda c: c.all_reduce(torch.ones(2).to_sparse()),
    "`output` has no plain memory": lambda c: c.all_reduce(ones(2), freed_view()),
    "for which there is no sum": lambda c: c.all_reduce(ones(2, dtype="datetime64[s]")),
    "`stream` is neither": lambda c: c.all_reduce(ones(2), stream="fast"),
    "`dtype` is text": lambda c: c.symmetric(1, "text"),
}


@pytest.mark.parametrize("words", [*BAD_VALUES, *BAD_TYPES])
def test_bad_input_names_its_argument_and_costs_nothing(words):
    def body(comm):
        if comm.rank == 0:
            with pytest.raises(TypeError if words in BAD_TYPES else ValueError, match=words) as refusal:
                (BAD_VALUES | BAD_TYPES)[words](comm)
            assert isinstance(refusal.value, tutti.InvalidArgumentError)
        comm.barrier()

    tutti.spawn(2, body, timeout=20)


def test_arrays_on_two_devices_are_refused():
    class OnAGpu(torch.Tensor):
        is_cpu, is_cuda, get_device = False, True, lambda self: 3

    with pytest.raises(ValueError, match="`output` is on the host, but `input` is on GPU 3"):
        tutti.Communicator.local(1)[0].all_reduce(torch.ones(2).as_subclass(OnAGpu), ones(2), stream=0)


def test_failures_name_the_rank():
    with pytest.raises(tutti.MismatchError, match="rank 2") as failure:
        tutti.spawn(3, lambda comm: comm.all_reduce(ones(5 if comm.rank == 2 else 4)))
    assert (failure.value.ranks, failure.value.call) == ((2,), 1)
    with pytest.raises(ZeroDivisionError):
        tutti.spawn(3, lambda comm: comm.barrier() if comm.rank < 2 else 1 / 0)
    first, absent = tutti.Communicator.local(2, timeout=0.2)
    with pytest.raises(tutti.RankTimeoutError, match="rank 1"):
        first.barrier()
    absent.close()
    with pytest.raises(tutti.InvalidUsageError, match="closed"):
        absent.barrier()


WAITS = {
    "collective": lambda comm: comm.all_reduce(ones(3)),
    "receive": lambda comm: comm.receive(ones(3), 1),
    "split": lambda comm: comm.split(0),
    "shrink": lambda comm: comm.shrink(),
    "join": lambda comm: comm.join(tutti.unique_id(), 0, 2),
    "spawn": lambda _: tutti.spawn(2, lambda comm: comm.receive(ones(1), 1 - comm.rank)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    """The signal comes from another thread, which shows that the GIL is free too."""

    def body(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        first, second = tutti.Communicator.local(2)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            WAITS[wait](first)
        if wait not in ("join", "spawn"):
            with pytest.raises(tutti.AbortedError, match="rank 0"):
                second.barrier()

    in_processes(1, body)


def test_a_handler_that_returns_leaves_the_call_alone():
    def body(_):
        (first, second), refusals, data = tutti.Communicator.local(2), [], ones(1)

        def handler(*_):
            refusals.append(pytest.raises(tutti.InvalidUsageError, first.barrier))

        def late():
            wait_until(lambda: sys._current_frames()[main].f_code is call.__code__, "the call has begun")
            os.kill(os.getpid(), signal.SIGUSR1)
            while not refusals:
                time.sleep(0.01)
            second.all_reduce(ones(1))

        def call():
            first.all_reduce(data)

        # So this thread gives up the GIL only when it waits.
        sys.setswitchinterval(60)
        signal.signal(signal.SIGUSR1, handler)
        main = threading.get_ident()
        threading.Thread(target=late).start()
        call()
        assert data == 2

    in_processes(1, body)


UNLIKE = [
    (ones(4), ones(2, dtype="complex64")),
    (ones(8, dtype="uint8"), ones(2, dtype=">f4")),
    (ones(2, dtype=">i4"), ones(2, dtype=">f4")),
    (np.zeros(2, "S4"), np.zeros(4, "S2")),
    (np.zeros(1, "i4,f4"), np.zeros(1, "f4,i4")),
    (torch.zeros(8, dtype=torch.float8_e4m3fnuz), torch.zeros(8, dtype=torch.float8_e8m0fnu)),
]


@pytest.mark.parametrize("arrays", UNLIKE)
def test_types_that_differ_mismatch_although_their_bytes_agree(arrays):
    def broadcast(comm, data):
        comm.broadcast(data, root=0)

    def transfer(comm, data):
        (comm.receive if comm.rank else comm.send)(data, 1 - comm.rank)
        # A small send hears of a mismatch only now.
        comm.barrier()

    def body(comm, call):
        call(comm, arrays[1].clone() if torch.is_tensor(arrays[1]) else arrays[1].copy())
        with pytest.raises(tutti.MismatchError, match="as type"):
            call(comm, arrays[comm.rank])

    for call in broadcast, transfer:
        tutti.spawn(2, body, call, timeout=20)


def waiting_thread(call):
    """Returns a thread that has had time to get into `call`, and a list for what that raises."""
    raised = []
    thread = threading.Thread(target=lambda: raised.append(pytest.raises(tutti.TuttiError, call).value), daemon=True)
    thread.start()
    time.sleep(0.5)
    return thread, raised


def test_a_second_thread_gets_an_error_and_does_not_queue():
    first, second = tutti.Communicator.local(2, timeout=60)
    thread, raised = waiting_thread(lambda: first.all_reduce(ones(8)))
    for comm in first, second:
        with pytest.raises(tutti.InvalidUsageError, match="two threads"):
            comm.all_reduce(100 * ones(8))
    thread.join()
    assert isinstance(raised[0], tutti.InvalidUsageError)


def test_an_abort_ends_a_call_after_a_close():
    first, _second = tutti.Communicator.local(2, timeout=60)
    thread, raised = waiting_thread(first.barrier)
    first.close()
    first.abort()
    thread.join()
    assert isinstance(raised[0], tutti.AbortedError)


def test_a_minority_goes_on_only_if_it_asks():
    _first, second = tutti.Communicator.local(2, timeout=0.2)
    with pytest.raises(tutti.NoQuorumError) as refusal:
        second.shrink()
    assert second.shrink(refusal.value.ranks).parent_ranks == [1]


@pytest.mark.parametrize("protocol", ["inline", "staged", "direct"])
@pytest.mark.parametrize("hosts", [False, True])
def test_a_read_only_array_is_broadcast_where_it_lies(protocol, hosts, tmp_path):
    (path := tmp_path / "data").write_bytes(numbers(0, 64 << 20, dtype="uint8").tobytes())
    os.environ["TUTTI_INTERFACE"] = "lo"
    id = tutti.unique_id()
    del os.environ["TUTTI_INTERFACE"]

    def check(comm):
        with path.open("rb") as file:
            # A write to this would be a fault.
            source = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE), "uint8")
        data = source if comm.rank == 1 else np.full_like(source, 99)
        comm.barrier()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for length in 5, 3000, 200_001, len(source):
            comm.broadcast(data[:length], root=1)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 32 << 10
        comm.barrier()
        assert (data == source).all()

    def body(rank):
        os.environ.update(TUTTI_PROTOCOL=protocol, TUTTI_HOST_ID=str(rank))
        check(tutti.Communicator.join(id, rank, 3)) if hosts else tutti.spawn(3, check)

    in_processes(3 if hosts else 1, body)
