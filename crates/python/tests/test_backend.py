"""The `torch.distributed` backend. Gloo is its reference, on whole numbers."""

import gc
import itertools
import os
import signal
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import in_group, in_processes, values, wait_until
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import tutti

Op = dist.ReduceOp
SIZE = 3
REALS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def collectives(rank, make, **how):
    """Yields each call's name, its handle, and its outputs. `make(seed, *shape)` makes the tensors."""
    own, many = make(rank, 6, 2), lambda: [make(10 + 3 * rank + peer, 6, 2) for peer in range(SIZE)]
    yield "broadcast", dist.broadcast(data := make(rank, 6, 2), 1, **how), [data]
    yield "all_reduce", dist.all_reduce(data := make(rank, 6, 2), **how), [data]
    yield "all_reduce_coalesced", dist.all_reduce_coalesced(data := [make(rank, 6, 2), make(5 + rank, 1, 3)], **how), data
    # Gloo spoils the others' inputs.
    yield "reduce", dist.reduce(data := make(rank, 6, 2), 2, **how), [data] if rank == 2 else []
    yield "all_gather", dist.all_gather(data := many(), own, **how), data
    yield "all_gather_into_tensor", dist.all_gather_into_tensor(data := make(9, 18, 2), own, **how), [data]
    lists = [[make(9, 6, 2), make(9, 1, 3)] for _ in range(SIZE)]
    yield (
        "all_gather_coalesced",
        dist.all_gather_coalesced(lists, [own, make(5 + rank, 1, 3)], **how),
        [*itertools.chain(*lists)],
    )
    yield "gather", dist.gather(own, data := many() if rank == 1 else None, 1, **how), data or []
    yield "scatter", dist.scatter(data := make(9, 6, 2), many() if rank == 2 else None, 2, **how), [data]
    yield "reduce_scatter", dist.reduce_scatter(data := make(9, 6, 2), many(), **how), [data]
    yield "reduce_scatter_tensor", dist.reduce_scatter_tensor(data := make(9, 2, 2), own, **how), [data]
    yield "all_to_all_single", dist.all_to_all_single(data := make(9, 6, 2), own, **how), [data]
    sent, received = [[1, 0, 5], [2, 2, 2], [0, 6, 0]][rank], [[1, 2, 0], [0, 2, 6], [5, 2, 0]][rank]
    yield "uneven", dist.all_to_all_single(data := make(9, sum(received), 2), own, received, sent, **how), [data]
    yield "barrier", dist.barrier(**how), []


def finish(calls):
    """Starts all before it waits for any."""
    calls = list(calls)
    for _, work, _ in calls:
        work and work.wait()
    return {name: [output.cpu() for output in outputs] for name, _, outputs in calls}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_collective_equals_gloos(device):
    def compare(rank, gloo, dtype):
        def plain(seed, *shape):
            return values(seed, *shape, dtype=dtype, device=device)

        def strided(seed, *shape):
            return torch.stack([plain(seed, *shape)] * 2, -1)[..., 0]

        def for_gloo(seed, *shape):
            """It lacks some calls for these types."""
            data = values(seed, *shape, dtype=dtype)
            return (
                torch.view_as_real(data) if dtype.is_complex else data.int() if dtype in (torch.int16, torch.bool) else data
            )

        def from_gloo(data):
            return torch.view_as_complex(data) if dtype.is_complex else data.to(dtype)

        theirs = finish(collectives(rank, for_gloo, group=gloo))
        theirs = {name: list(map(from_gloo, outputs)) for name, outputs in theirs.items()}
        for make, is_async in itertools.product([plain, strided], [False, True]):
            ours, what = finish(collectives(rank, make, async_op=is_async)), f"{dtype}, {make.__name__}, {is_async}"
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text, what=what: f"{what}: {text}")

    def body(rank):
        gloo = dist.new_group(backend="gloo")
        for dtype in [*REALS, *INTEGERS, torch.bool, torch.complex64, torch.complex128, torch.int16]:
            compare(rank, gloo, dtype)

    in_group(SIZE, body)


def test_every_operator(device):
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        arithmetic, bitwise = [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX], [Op.BAND, Op.BOR, Op.BXOR]
        for dtype in REALS + INTEGERS:
            for op in arithmetic + (bitwise if dtype in INTEGERS else []):
                ours, theirs = values(rank, 50_001, dtype=dtype, device=device), values(rank, 50_001, dtype=dtype)
                dist.all_reduce(ours, op), dist.all_reduce(theirs, op, gloo)
                assert torch.equal(ours.cpu(), theirs), (dtype, op)
        # Gloo has neither of these in every version.
        inputs = [values(peer, 6, device=device) for peer in range(SIZE)]
        factor = torch.tensor([rank / 2], device=device)
        for op, expected in [
            (Op.AVG, sum(inputs).cpu() / SIZE),
            (dist._make_nccl_premul_sum(0.25), sum(inputs) / 4),
            (dist._make_nccl_premul_sum(factor), inputs[1] / 2 + inputs[2]),
        ]:
            dist.reduce_scatter_tensor(share := torch.empty(2, device=device), inputs[rank], op)
            assert torch.equal(share.cpu(), expected.cpu()[2 * rank :][:2])

    in_group(SIZE, body)


def test_what_gloo_lacks(device):
    def body(rank):
        def shard(sender, receiver):
            return values(3 * sender + receiver, (sender + 2 * receiver) % 3, 4, device=device)

        def equal(tensors, others):
            return all(map(torch.equal, tensors, others))

        peers = range(SIZE)
        dist.all_to_all(got := [shard(peer, rank) - 9 for peer in peers], [shard(rank, peer) for peer in peers])
        assert equal(got, [shard(peer, rank) for peer in peers])
        dist.all_gather(got := [shard(peer, 0) - 9 for peer in peers], shard(rank, 0))
        assert equal(got, [shard(peer, 0) for peer in peers])
        dist.reduce_scatter(got := shard(rank, 0) - 9, [shard(peer, 0) * rank for peer in peers])
        assert torch.equal(got, 3 * shard(rank, 0))
        for dtype in [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.complex32]:
            dist.broadcast(data := values(rank, 9, dtype=dtype, device=device), 2)
            assert torch.equal(data.view(torch.uint8).cpu(), values(2, 9, dtype=dtype).view(torch.uint8))

    in_group(SIZE, body)


def test_objects_sparse_tensors_and_coalescing(device):
    def body(rank):
        dist.all_gather_object(everyone := [None] * SIZE, {"rank": "x" * rank})
        dist.gather_object(rank, gathered := [None] * SIZE if rank == 1 else None, 1)
        dist.scatter_object_list(mine := [None], ["a", ["b"], 3], 0)
        dist.broadcast_object_list(told := [rank, str(rank)], 2)
        assert everyone == [{"rank": "x" * peer} for peer in range(SIZE)] and gathered in ([0, 1, 2], None)
        assert (mine, told) == ([["a", ["b"], 3][rank]], [2, "2"])
        if rank == 0:
            dist.send_object_list([{1: 2}], 2)
        elif rank == 2:
            assert dist.recv_object_list(got := [None], 0) == 0 and got == [{1: 2}]

        dist.all_reduce(sparse := values(rank, 5, 2, device=device).to_sparse(1))
        assert torch.equal(sparse.to_dense().cpu(), sum(values(peer, 5, 2) for peer in range(SIZE)))
        for where in (None, torch.device(device)):
            outputs = [torch.zeros(SIZE * count, device=device) for count in (1, 2)]
            with dist._coalescing_manager(device=where, async_ops=True) as works:
                for output in outputs:
                    dist.all_gather_into_tensor(output, torch.full((len(output) // SIZE,), float(rank), device=device))
            works.wait()
            assert [output.tolist() for output in outputs] == [[0, 1, 2], [0, 0, 1, 1, 2, 2]]

    in_group(SIZE, body)


def test_sends_are_matched_by_tag_and_sender(device):
    def body(rank):
        def message(sender, tag):
            return values(10 * sender + tag, 1 + 70_000 * (tag % 2), 2, device=device)

        following, previous = (rank + 1) % SIZE, (rank - 1) % SIZE
        sends = [dist.isend(message(rank, tag), following, tag=tag) for tag in (1, 2, 3)]
        sends.append(dist.isend(message(rank, 5).T, following, tag=1))
        for tag, content in [(3, 3), (1, 1), (2, 2)]:
            assert dist.recv(got := message(9, tag), previous, tag=tag) == previous
            assert torch.equal(got, message(previous, content))
        dist.recv((got := message(9, 1)).T, previous, tag=1)
        assert torch.equal(got, message(previous, 5)) and all(send.wait() for send in sends)

        # Every rank sends first, to itself too.
        outputs = [message(9, 1) for _ in range(SIZE)]
        ops = [dist.P2POp(dist.isend, message(rank, 1), peer) for peer in range(SIZE)]
        ops += [dist.P2POp(dist.irecv, output, peer) for peer, output in enumerate(outputs)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        assert all(torch.equal(output, message(peer, 1)) for peer, output in enumerate(outputs))

        if rank:
            return dist.send(message(rank, 7), 0, tag=7)
        for output, sender in [(output, dist.recv(output, tag=7)) for output in outputs[1:]]:
            assert torch.equal(output, message(sender, 7))
        assert not torch.equal(outputs[1], outputs[2])

    in_group(SIZE, body)


def test_an_async_call_overlaps_and_keeps_its_tensors():
    def body(rank):
        side = dist.new_group()
        if rank == 1:
            dist.barrier(side)
        with torch.inference_mode():
            data = torch.full((4, 2), rank + 1.0)
        kept, forgotten = dist.all_reduce(data.T, async_op=True), torch.ones(3)
        dist.all_reduce(forgotten, async_op=True)
        watch, forgotten = weakref.ref(forgotten), None

        def go_on(future):
            # As DDP's hook for PowerSGD does.
            return dist.all_reduce(future.value()[0] * 1, async_op=True).get_future().wait()[0]

        if rank == 0:
            gc.collect()
            assert not kept.is_completed() and watch() is not None
            with pytest.raises(tutti.RankTimeoutError):
                kept.wait(timedelta(milliseconds=10))
            dist.barrier(side)
        assert kept.get_future().then(go_on).wait().eq(6).all() and data.eq(3).all() and kept.get_future_result().wait() == 0
        # A blocking call follows those before it.
        dist.all_reduce(last := torch.ones(1, dtype=torch.int8))
        dist.barrier(async_op=True).wait()
        assert last == 2 and watch() is None

    in_group(2, body)


def test_subgroups_meshes_and_functional_calls(device):
    def body(rank):
        group = dist.new_group([3, 1])
        if rank % 2:
            dist.broadcast(data := torch.tensor([rank], device=device), 3, group)
            assert (data, dist.get_backend(group), group.rank()) == (3, "tutti", rank // 2)
            group.allreduce(data, Op.PRODUCT).wait(), group.allreduce([data.add_(rank)]).wait()
            group.broadcast(told := data + rank, 0).wait()
            assert told == 23
            dist.destroy_process_group(group)
            for late in (lambda: group.allreduce([data]), lambda: group.recv([data], 1 - rank // 2, 0)):
                with pytest.raises(tutti.InvalidUsageError, match="closed"):
                    late().wait()
        mesh, whole = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp")), values(0, 6, 4, device=device)
        sharded = distribute_tensor(whole * (rank == 0), mesh, [Shard(0), Shard(1)])
        assert torch.equal(sharded.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
        partial = DTensor.from_local(whole * rank, mesh, [Partial(), Partial()])
        assert torch.equal(partial.redistribute(mesh, [Shard(0), Replicate()]).full_tensor(), 6 * whole)

        def step(x):
            return functional.all_to_all_single(functional.all_reduce(x, "max", mesh["tp"]), None, None, mesh["dp"])

        assert step(torch.full((2,), float(rank), device=device)).tolist() == [1, 3]

    in_group(4, body)


def test_a_checkpoint_is_saved_in_the_background(tmp_path):
    def body(rank):
        from torch.distributed import checkpoint

        mesh = init_device_mesh("cpu", (2,))
        saved, loaded = ({"x": distribute_tensor(values(seed, 5, 2), mesh, [Shard(0)])} for seed in (0, 1))
        checkpoint.async_save(saved, checkpoint_id=tmp_path).result()
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        assert torch.equal(loaded["x"].full_tensor(), values(0, 5, 2))

    in_group(2, body)


def test_bad_input_names_its_argument():
    def body(rank):
        (freed := torch.ones(2)).untyped_storage().resize_(0)
        for words, call in {
            "`output` has 3 elements": lambda: dist.all_gather_into_tensor(torch.ones(3), torch.ones(2)),
            "`tensor_list` has 1 tensors": lambda: dist.all_gather([torch.ones(2)], torch.ones(2), async_op=True).wait(),
            r"`gather_list\[1\]` has 3 elements": lambda: dist.gather(torch.ones(2), [torch.ones(2), torch.ones(3)], rank),
            "tensors of Float have no bitwise": lambda: dist.all_reduce(torch.ones(2), Op.BAND),
            "`tensor` has no plain memory": lambda: dist.all_reduce(freed),
            "must share 2 rows among 2 ranks": lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2), [1, 1], [2, 1]),
            "`root` is 5": lambda: dist.broadcast(torch.ones(2), 5),
            "`dst` is 5": lambda: dist.send(torch.ones(2), 5),
        }.items():
            with pytest.raises(tutti.InvalidArgumentError, match=words):
                call()
        if rank == 0:
            with pytest.raises(tutti.MismatchError, match="rank 0 sends f32 x 3 .* f32 x 4"):
                dist.send(torch.ones(3), 1)
                dist.barrier()
        else:
            with pytest.raises(tutti.MismatchError, match="rank 0 sends f32 x 3 .* f32 x 4"):
                dist.recv(torch.ones(4), 0)

    in_group(2, body)


def test_a_mismatch_names_the_global_rank(device):
    def body(rank):
        group = dist.new_group([1, 2, 3])
        if rank:
            with pytest.raises(tutti.MismatchError, match="rank 2 here is global rank 3"):
                dist.all_reduce(torch.ones(5 if rank == 3 else 4, device=device), group=group)
                dist.barrier(group)

    in_group(4, body)


def test_a_death_reaches_handles_futures_and_ddp():
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        side, loss = dist.new_group(), model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1.*died"):
            loss.backward()
        for work in (dist.irecv(torch.ones(1), 1, side), dist.barrier(async_op=True)):
            with pytest.raises(tutti.RankDiedError, match="rank 1") as raised:
                work.wait()
            assert raised.value.ranks == (1,) and raised.value.is_fatal and work.get_future_result().wait() != 0

    in_group(3, body, [0, -9, 0])


@pytest.mark.parametrize(
    "call", [dist.all_reduce, lambda data, group: dist.recv(data, 2, group)], ids=["collective", "recv"]
)
def test_the_timeout_names_a_rank_that_stops_calling(call):
    def body(rank):
        dist.barrier()
        brief = dist.new_group(timeout=timedelta(seconds=2))
        if rank != 2:
            with pytest.raises(tutti.RankTimeoutError, match="rank 2"):
                call(torch.ones(1), group=brief)
        dist.barrier()

    in_group(3, body)


def test_a_receive_from_anybody_has_the_timeout_too():
    def body(rank):
        brief = dist.new_group()
        brief.set_timeout(timedelta(seconds=0.5))
        if rank == 0:
            with pytest.raises(tutti.RankTimeoutError, match="from any rank: timed out .* rank 1"):
                dist.recv(torch.ones(1), group=brief, tag=4)
        dist.barrier()

    in_group(2, body)


def test_groups_can_be_made_again_and_leave_no_thread(tmp_path):
    def threads():
        return len(os.listdir("/proc/self/task"))

    def body(rank):
        store, before = dist.FileStore(str(tmp_path / "store"), 3), threads()
        for round in range(40):
            dist.init_process_group("tutti", store=store, rank=rank, world_size=3)
            if round % 2:
                dist.all_reduce(data := torch.ones(1), async_op=True).get_future().wait()
                assert data == 3
            time.sleep(0.002 * (round % 3 == rank))
            dist.destroy_process_group()
        wait_until(lambda: threads() <= before + 1, "only the monitor is left")

    in_processes(3, body)


def test_an_id_from_before_a_restart_is_replaced(tmp_path):
    """A rank of the last attempt chose an id on a host that has gone. Now the other comes first, and waits at that id."""
    path = str(tmp_path / "store")

    def join(rank, timeout):
        dist.init_process_group("tutti", store=dist.FileStore(path), rank=rank, world_size=2, timeout=timedelta(seconds=timeout))

    def last_attempt(_):
        os.environ.update(TUTTI_HOST_ID="gone", MASTER_ADDR="127.0.0.1")
        pytest.raises(tutti.RankTimeoutError, join, 0, 0.1)
        os._exit(0)

    def body(rank):
        os.environ.update(TUTTI_HOST_ID=str(rank), MASTER_ADDR="127.0.0.1")
        time.sleep(1 - rank)
        join(rank, 60)
        dist.all_reduce(data := torch.ones(1))
        assert data == 2 and used() == 2
        dist.barrier()

    def used():
        return len({key.split("/")[-2] for key in dist.FileStore(path).list_keys() if key.endswith("/1") and "tutti" in key})

    in_processes(1, last_attempt)
    in_processes(2, body)
