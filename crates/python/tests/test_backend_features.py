"""What PyTorch builds on a backend: tracing, hooks, recorders, new groups from old, and the lifetimes of calls."""

import copy
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import LIMIT, in_group, in_processes, values, wait_until
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import tutti
import tutti.distributed


def since(*version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"PyTorch offers it to other backends from {version} on")


def check_sum(group=None, device="cpu"):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    dist.all_reduce(data := values(rank, 9, device=device), group=group)
    assert torch.equal(data.cpu(), sum(values(peer, 9) for peer in range(size)))


def test_a_sparse_sum_keeps_its_rows_and_has_the_dense_bits(device):
    rows = [[7, 3, 7], [], [3, 10**9 - 1, 5]]

    def of_rank(rank):
        data = torch.randn(len(rows[rank]), 1024, generator=torch.Generator().manual_seed(rank))
        data[1:2] = 0
        return torch.sparse_coo_tensor([rows[rank]], data, (10**9, 1024), device=device, check_invariants=True)

    def body(rank):
        used, own = [3, 5, 7, 10**9 - 1], of_rank(rank).coalesce()
        dense = torch.zeros(4, 1024, device=device)
        dense[[used.index(row) for row in own.indices()[0].tolist()]] = own.values()
        dist.all_reduce(dense), dist.all_reduce(sparse := of_rank(rank))
        assert sparse.indices().tolist() == [used] and torch.equal(sparse.values(), dense)

    in_group(3, body)


def test_tensors_may_share_memory(device):
    def body(rank):
        data = values(rank, 6, device=device)
        dist.all_reduce_coalesced([data, data, data[2:]])
        assert torch.equal(data.cpu(), values(0, 6) + values(1, 6))
        whole = torch.full((2, 3), rank + 1.0, device=device)
        dist.all_gather([whole[1], whole[0]], whole[0])
        assert whole[:, 0].tolist() == [2, 1]
        dist.all_to_all_single(data := values(rank, 2, 4, device=device), data)
        assert torch.equal(data.cpu(), torch.stack([values(peer, 2, 4)[rank] for peer in range(2)]))

    in_group(2, body)


def test_tracers_and_the_profiler_see_the_calls():
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(x):
        dist.all_reduce(y := x + 1 + dist.group.WORLD.rank())
        return y

    def body(rank):
        traced = make_fx(step)(torch.zeros(2))(torch.zeros(2))
        # The graph has no wait of its own.
        dist.barrier()
        assert traced.tolist() == torch.compile(step, backend="aot_eager", fullgraph=True)(torch.zeros(2)).tolist() == [3, 3]
        with torch.profiler.profile() as profile, CommDebugMode() as mode:
            check_sum()
        assert "tutti:all_reduce" in [event.name for event in profile.events()] and mode.get_total_counts() == 1

    in_group(2, body)


@since(2, 16)
def test_the_flight_recorder_tells_finished_calls_from_waiting_ones():
    def states():
        trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="tutti"))
        return [entry["state"] for entry in trace["entries"] if "all_reduce" in entry["profiling_name"]]

    def body(rank):
        side = dist.new_group()
        check_sum()
        if rank == 1:
            dist.barrier(side)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if rank == 0:
            assert states() == ["completed", "scheduled"]
            dist.barrier(side)
        work.wait()
        wait_until(lambda: states() == ["completed"] * 2, "the second call is recorded as complete")

    in_group(2, body)


def test_a_tensor_parallel_output_and_a_built_in_hook(device):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def body(rank):
        torch.manual_seed(0)
        whole = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(device)
        plan, batch = {"0": ColwiseParallel(), "1": RowwiseParallel()}, torch.ones(2, 4, device=device)
        with torch.no_grad():
            dist.all_reduce(output := parallelize_module(copy.deepcopy(whole), init_device_mesh(device, (2,)), plan)(batch))
            torch.testing.assert_close(output + 0, 2 * whole(batch))
        replicated = DistributedDataParallel(whole[0])
        replicated._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        replicated(batch * (rank + 1)).sum().backward()
        assert whole[0].weight.grad.eq(3).all()

    in_group(2, body)


def test_it_can_serve_one_kind_of_device_beside_gloo(tmp_path):
    def body(rank):
        dist.init_process_group("cpu:gloo,cuda:tutti", f"file://{tmp_path}/store", rank=rank, world_size=2)
        names = [dist.group.WORLD._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]
        assert names == ["gloo", "tutti"]
        check_sum()
        assert tutti.distributed.communicator().all_reduce(rank + 1) == 3
        dist.destroy_process_group()

    in_processes(2, body)


def test_a_group_splits_and_shrinks():
    def body(rank):
        part = dist.group.WORLD.split_group([3, 1, 0], group_name="part")
        if rank != 2:
            part.allgather([gathered := [torch.zeros(1) for _ in range(3)]], [torch.tensor([float(rank)])]).wait()
            assert sorted(torch.cat(gathered).tolist()) == [0, 1, 3] and gathered[part.rank()] == rank
        assert (part is None) == (rank == 2)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tutti.RankDiedError):
            check_sum()
        shrunk = dist.shrink_group([1])
        assert (shrunk.size(), shrunk.rank()) == (3, max(rank - 1, 0))
        check_sum(shrunk)

    in_group(4, body, [0, -9, 0, 0])


def test_a_group_may_be_bound_to_its_device(device, tmp_path):
    def body(rank):
        own = torch.device(device, rank % torch.cuda.device_count() if device == "cuda" else 0)
        if device == "cuda":
            torch.cuda.set_device(own)
        dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=3, device_id=own)
        for part in (dist.new_group([0, 2]), dist.split_group(split_ranks=[[0, 2]])):
            if rank == 1:
                continue
            check_sum(part, device)
            data = values(rank, 50_000, device=device)
            # One end is batched, and the other is not.
            dist.recv(data, 0, part) if rank else dist.batch_isend_irecv([dist.P2POp(dist.isend, data, 2, part)])[0].wait()
            assert torch.equal(data.cpu(), values(0, 50_000))
        dist.barrier()
        dist.destroy_process_group()

    if device == "cpu" and torch.__version__ < (2, 16):
        pytest.skip("this PyTorch binds only accelerators")
    in_processes(3, body)


def test_every_timeout_takes_effect():
    brief = timedelta(seconds=0.5)

    def after_setting(group):
        group.set_timeout(brief)
        check_sum(group)

    def of_one_call(group):
        options = dist.AllreduceOptions()
        options.timeout = brief
        group.allreduce([torch.ones(1)], options).wait()

    def body(rank):
        for call in (after_setting, of_one_call, lambda group: group.monitored_barrier(brief, True)):
            group = dist.new_group()
            if rank == 0:
                with pytest.raises(tutti.RankTimeoutError) as raised:
                    call(group)
                assert raised.value.ranks == (1, 2)
            dist.barrier()
        # That of one call does not outlast it.
        dist.barrier()
        dist.group.WORLD.monitored_barrier(timedelta(seconds=2), False)
        time.sleep(2.5 * (rank == 1))
        check_sum()

    in_group(3, body)


def test_a_receive_may_stand_for_longer_than_the_timeout():
    def body(rank):
        brief, stop = dist.new_group(), torch.zeros(1)
        brief.set_timeout(timedelta(seconds=1))
        standing = dist.irecv(stop, 0, brief, tag=9) if rank else None
        time.sleep(1.5)
        dist.barrier()
        check_sum(brief)
        standing.wait() if rank else dist.send(torch.ones(1), 1, brief, tag=9)
        assert stop == rank
        dist.irecv(forgotten := torch.zeros(1), 1 - rank)
        watch, forgotten = weakref.ref(forgotten), None
        assert watch() is not None
        dist.barrier()
        dist.isend(torch.ones(1), 1 - rank)
        wait_until(lambda: watch() is None, "a receive that is over has let go of its tensor")

    in_group(2, body)


def test_a_rank_that_leaves_holds_nobody_up_and_its_message_stays(tmp_path):
    def body(rank):
        check_sum()
        if rank == 2:
            dist.isend(torch.arange(4.0), 0), dist.irecv(torch.ones(1), 1)
            return
        wait_until(lambda: left.exists(), "rank 2 has left")
        if rank == 1:
            return dist.send(torch.ones(1), 0)
        assert dist.recv(one := torch.zeros(1), 1) == 1 and dist.recv(four := torch.zeros(4), 2) == 2
        assert (one.tolist(), four.tolist()) == ([1], [0, 1, 2, 3])
        with pytest.raises(tutti.RankLeftError):
            check_sum()

    def run(rank):
        dist.init_process_group("tutti", f"file://{left.parent}/store", rank=rank, world_size=3)
        body(rank)
        dist.destroy_process_group()
        left.touch()

    left = tmp_path / "left"
    in_processes(3, run)


@pytest.mark.parametrize("is_received", [True, False])
def test_leaving_waits_for_a_large_send_unless_its_receiver_waits_for_the_sender(is_received):
    def body(rank):
        check_sum()
        data = values(0, 1 << 18)
        if rank == 1:
            dist.isend(data, 0)
        elif is_received:
            time.sleep(4)
            dist.recv(received := torch.zeros_like(data), 1)
            assert torch.equal(received, data)
        else:
            with pytest.raises(tutti.InvalidUsageError, match="deadlock"):
                check_sum()

    in_group(2, body)


def test_a_signal_handler_may_make_calls():
    def body(rank):
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(dist.barrier()))
        side = dist.new_group()
        if rank == 0:
            threading.Timer(0.3, lambda: (os.kill(os.getpid(), signal.SIGUSR1), time.sleep(0.3), dist.barrier(side))).start()
        else:
            dist.barrier(side)
        check_sum()
        if rank == 1:
            signal.raise_signal(signal.SIGUSR1)
        wait_until(lambda: handled, "the handler has run")
        check_sum()

    in_group(2, body)


def test_transfers_in_a_ring_may_all_receive_first_and_be_captured(device):
    def body(rank):
        following, previous = (rank + 1) % 3, (rank - 1) % 3
        own, got = values(rank, 300_000, device=device), torch.empty(300_000, device=device)

        def singly():
            return [dist.irecv(got, previous), dist.isend(own, following)]

        def batched():
            return dist.batch_isend_irecv([dist.P2POp(dist.irecv, got, previous), dist.P2POp(dist.isend, own, following)])

        for start in (singly, batched):
            got.fill_(-1)
            assert all(work.wait() for work in start()) and torch.equal(got.cpu(), values(previous, 300_000))
            if device == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    assert all(work.wait() for work in start())
                got.fill_(-1), graph.replay()
                assert torch.equal(got.cpu(), values(previous, 300_000))
        pending = dist.irecv(got.fill_(-1))
        sent = dist.isend(own, following)
        assert pending.wait() and sent.wait() and torch.equal(got.cpu(), values(previous, 300_000))
        dist.barrier()
        if rank:
            return dist.send(own, 0)
        assert all(torch.equal(got.cpu(), values(sender, 300_000)) for sender in (dist.recv(got) for _ in range(2)))

    in_group(3, body)


def test_a_missing_compiler_is_named_with_the_cure(tmp_path):
    program = """if True:
        import torch.distributed as dist, tutti.distributed._loading as loading
        loading.SHIPPED /= "none"
        dist.init_process_group("tutti", store=dist.HashStore(), rank=0, world_size=1)"""
    variables = os.environ | {"CXX": "no-such-compiler", "TUTTI_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True, timeout=LIMIT, check=False)
    assert "UnavailableError" in run.stderr and "there is no `no-such-compiler`; install g++" in run.stderr


def test_many_ranks_fill_the_cache_with_one_compilation(tmp_path):
    from tutti.distributed._build import build

    (compiler := tmp_path / "compiler").write_text(
        f'#!/bin/sh\necho run >> {tmp_path}/runs\nfor last; do :; done\necho half > "$last"; sleep 0.3; echo whole > "$last"\n'
    )
    compiler.chmod(0o755)

    def body(_):
        os.environ["CXX"] = str(compiler)
        assert build(tmp_path / "cache").read_text() == "whole\n"

    in_processes(6, body)
    assert (tmp_path / "runs").read_text() == "run\n"
