"""Tags, requests, results, numbers and objects in `tutti.Communicator`."""

import asyncio
import gc

import numpy as np
import pytest
import torch
from ranks import in_processes

import tutti

LARGE = 100_000


def ramp(rank, count=LARGE):
    return np.arange(count) + 1000 * rank


def test_small_sends_cross_and_are_taken_by_tag():
    def body(comm):
        peer = 1 - comm.rank
        assert comm.probe(blocking=False) is None
        comm.barrier()
        for tag in (1, 2, 3):
            comm.send(ramp(comm.rank, tag), peer, tag=tag)
        assert (comm.probe(tag=3).count, comm.probe(peer).tag) == (3, 1)
        status = comm.receive(room := np.full(4, -1), tag=2, up_to=True)
        assert (status.source, status.tag, status.count, list(room)) == (peer, 2, 2, [*ramp(peer, 2), -1, -1])
        assert [comm.receive(np.empty(count, int), peer, tag=None).tag for count in (1, 3)] == [1, 3]
        comm.send_receive(ramp(comm.rank), peer, theirs := np.empty(LARGE, int), peer)
        assert np.array_equal(theirs, ramp(peer))
        with pytest.raises(tutti.InvalidArgumentError, match="`tag` is -1"):
            comm.send(room, peer, tag=-1)

    tutti.spawn(2, body, timeout=20)


def test_requests_keep_their_arrays_and_give_results():
    def body(comm):
        peer, strided = 1 - comm.rank, np.zeros((LARGE, 2), int)[:, 0]
        standing = comm.receive(np.empty(1), tag=9, blocking=False)
        requests = [
            comm.receive(strided, peer, blocking=False),
            comm.send(torch.from_numpy(ramp(comm.rank)).clone(), peer, synchronous=True, blocking=False),
            comm.all_reduce(ramp(comm.rank, 2), blocking=False),
            comm.barrier(blocking=False),
        ]
        gc.collect()
        assert tutti.wait_any([standing, requests[2]]) == 1 and tutti.wait_any([]) is None
        status, _, total, _ = tutti.wait_all(requests)
        assert (status.count, list(total)) == (LARGE, [1000, 1002]) and np.array_equal(strided, ramp(peer))
        assert not standing.is_done() and (comm.rank == 0 or standing.cancel())
        # A receive from any rank ends once all others have left.
        comm.barrier()
        with pytest.raises(tutti.InvalidUsageError, match="listed twice"):
            tutti.wait_all(requests + requests)

    tutti.spawn(2, body, timeout=20)


def test_a_request_is_awaited_beside_other_tasks():
    async def main(comm):
        if comm.rank == 1:
            await asyncio.sleep(0.1)
            return await comm.send_object({"late": 1}, 0, blocking=False), await comm.scan(2, blocking=False)
        total = asyncio.ensure_future(comm.scan(5, blocking=False))
        await asyncio.sleep(0)
        return comm.receive_object(), await total

    assert tutti.spawn(2, lambda comm: asyncio.run(main(comm)), timeout=20) == [({"late": 1}, 5), (None, 7)]


@pytest.mark.parametrize("library", [np.asarray, torch.as_tensor])
def test_outputs_are_made_and_returned(library):
    def body(comm):
        rank, counts = comm.rank, [2, 0, 1]
        rows = library(np.arange(6).reshape(3, 2) + 10 * rank)
        results = [
            comm.all_gather(rows[:1]),
            comm.reduce_scatter(rows, counts=counts),
            comm.all_to_all(rows),
            comm.gather(rows[: counts[rank]], root=1, counts=counts),
            comm.scatter(rows, library(np.empty((counts[rank], 2), int)), root=2, counts=counts),
            comm.exclusive_scan(rows[0], library(np.full(2, -1))),
            comm.scan(rows[2], op="max"),
        ]
        assert all(result is None or type(result) is type(rows) for result in results)
        return [None if result is None else result.tolist() for result in results]

    firsts = [[0, 1], [10, 11], [20, 21]]
    assert tutti.spawn(3, body, timeout=20) == [
        [firsts, [[30, 33], [36, 39]], firsts, None, [[20, 21], [22, 23]], [-1, -1], [4, 5]],
        [firsts, [], [[2, 3], [12, 13], [22, 23]], [[0, 1], [2, 3], [20, 21]], [], [0, 1], [14, 15]],
        [firsts, [[42, 45]], [[4, 5], [14, 15], [24, 25]], None, [[24, 25]], [10, 12], [24, 25]],
    ]


def test_numbers_and_objects():
    def body(comm):
        rank, is_root = comm.rank, comm.rank == 1
        assert (comm.all_reduce(rank + 0.5), comm.all_reduce(is_root, op="or"), comm.broadcast(rank, root=2)) == (4.5, True, 2)
        assert repr(comm.all_reduce(np.float32(rank), op="max")) == repr(np.float32(2))
        assert (comm.all_gather(rank), comm.exclusive_scan(rank + 1)) == ([0, 1, 2], [None, 1, 3][rank])
        assert (comm.reduce(rank, root=1), comm.gather(rank, root=1)) == ((3, [0, 1, 2]) if is_root else (None, None))
        with pytest.raises(tutti.UnsupportedTypeError, match="64 bits"):
            comm.all_reduce(1 << 70)

        own, everybody = {"x" * 50_000 * rank}, [{"x" * 50_000 * other} for other in range(3)]
        assert comm.broadcast_object(own, root=2) == everybody[2] and comm.all_gather_object(own) == everybody
        assert comm.gather_object(own, root=1) == (everybody if is_root else None)
        assert comm.scatter_object(everybody if is_root else None, root=1) == own

    tutti.spawn(3, body, timeout=20)


def test_array_interfaces():
    def body(comm):
        shared = np.asarray(comm.symmetric((2, 3), "float32"))
        shared[:] = comm.rank + 1
        assert comm.all_reduce(shared).tolist() == [[3] * 3] * 2
        times = np.array([comm.rank, 7, 8, 9], "datetime64[s]")
        assert comm.broadcast(times[::2], root=1).astype(int).tolist() == [1, 8]
        with pytest.raises(tutti.UnsupportedTypeError, match="references to objects"):
            comm.broadcast(np.zeros(1, [("when", "datetime64[s]"), ("what", object)]), root=0)
        with pytest.raises(tutti.MismatchError):
            comm.broadcast(times.astype(f"datetime64[{'sD'[comm.rank]}]"), root=0)

    tutti.spawn(2, body, timeout=20)


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="there is no GPU")
def test_the_cuda_array_interface_and_requests_on_streams():
    class OnlyInterface:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__

    job = tutti.unique_id()

    def body(rank):
        comm = tutti.Communicator.join(job, rank, 2, timeout=120)
        data = torch.full((5,), rank + 1.0, device="cuda")
        comm.all_reduce(OnlyInterface(data), blocking=False).wait()
        shared = torch.as_tensor(OnlyInterface(memory := comm.symmetric(5, "float32", gpu=True)), device="cuda")
        comm.scan(data, memory)
        assert shared.tolist() == [3.0 * (rank + 1)] * 5

    in_processes(2, body)
