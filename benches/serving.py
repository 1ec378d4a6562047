"""Times the serving calls on GPUs beside the same work on NCCL, from CUDA graphs, in bf16, under torchrun or `tutti run`.

    serving.py

It prints CSV. A time is the median of 7 replays, for the slowest rank. Ranks that share a GPU need MPS, and NCCL 2.30 or later.
"""

import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

import tutti
import tutti.serving

EPSILON, EXPERTS, TOP_K, EXPERT_WIDTH = 1e-6, 256, 8, 7168

Step = Callable[[], Tensor]


@triton.jit  # type: ignore[untyped-decorator]
def add_and_norm(
    rows: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    new_residual: tl.tensor,
    output: tl.tensor,
    width: tl.constexpr,
) -> None:
    columns = tl.arange(0, width)
    at = tl.program_id(0) * width + columns
    summed = tl.load(rows + at) + tl.load(residual + at)
    tl.store(new_residual + at, summed)
    wide = summed.to(tl.float32)
    tl.store(output + at, wide * tl.rsqrt(tl.sum(wide * wide) / width + 1e-6) * tl.load(weight + columns))


def random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)).bfloat16()


def norm_steps(norm: tutti.serving.AllReduceNorm, width: int, tokens: int) -> tuple[Step, Step]:
    rows, residual, weight = random(2 + norm.comm.rank, tokens, width), random(0, tokens, width), random(1, width)
    # NCCL sums in place, so its rows grow from call to call. Only the first result is compared.
    summed, new_residual, output = rows.clone(), torch.empty_like(rows), torch.empty_like(rows)

    def on_nccl() -> Tensor:
        dist.all_reduce(summed)
        add_and_norm[tokens,](summed, residual, weight, new_residual, output, width, num_warps=16)
        return output

    return lambda: norm(rows, residual, weight, EPSILON)[0], on_nccl


def expert_steps(comm: tutti.Communicator, tokens: int) -> tuple[Step, Step]:
    """The experts return their rows as they are."""
    experts, local = tutti.serving.Experts(comm, EXPERTS, TOP_K, EXPERT_WIDTH, torch.bfloat16, tokens, "cuda"), EXPERTS // comm.size
    choices = [random(100 + rank, tokens, EXPERTS).topk(TOP_K) for rank in range(comm.size)]
    rows, ids = random(comm.rank, tokens, EXPERT_WIDTH), choices[comm.rank].indices.int()
    weights = choices[comm.rank].values.float().softmax(-1)
    # A graph cannot wait for the counts, so NCCL is given them beforehand. That is in its favour.
    splits = torch.stack([torch.bincount(each.indices.flatten() // local, minlength=comm.size) for each in choices])
    sent, received = splits[comm.rank].tolist(), splits[:, comm.rank].tolist()
    narrow_weights = weights.bfloat16()[:, None]

    def on_tutti() -> Tensor:
        dispatched = experts.dispatch(rows, ids)
        return experts.combine(dispatched.rows, dispatched, weights)

    def exchange(outgoing: Tensor, outgoing_counts: list[int], incoming_counts: list[int]) -> Tensor:
        incoming = outgoing.new_empty(sum(incoming_counts), *outgoing.shape[1:])
        dist.all_to_all_single(incoming, outgoing, incoming_counts, outgoing_counts)
        return incoming

    def put_back(values: Tensor, order: Tensor) -> Tensor:
        return values[torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))]

    def on_nccl() -> Tensor:
        sorted_ids, order = ids.flatten().sort(stable=True)
        by_expert = exchange(sorted_ids, sent, received).argsort(stable=True)
        grouped = exchange(rows[order // TOP_K], sent, received)[by_expert]
        results = put_back(exchange(put_back(grouped, by_expert), received, sent), order)
        return torch.bmm(narrow_weights, results.view(tokens, TOP_K, -1)).squeeze(1)

    return on_tutti, on_nccl


def microseconds(comm: tutti.Communicator, step: Step, calls: int) -> float:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        for _ in range(calls):
            step()
    times = []
    for _ in range(8):
        comm.barrier()
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(comm.all_reduce(time.perf_counter() - start, op="max"))
    # NCCL cannot end a communicator while a graph of it lives.
    graph.reset()
    return float(1e6 * statistics.median(times[1:]) / calls)


def compare(comm: tutti.Communicator, name: str, steps: tuple[Step, Step], calls: int) -> None:
    ours, theirs = (step().float() for step in steps)
    if not (error := (ours - theirs).norm() / theirs.norm()) < 0.02:
        raise ArithmeticError(f"the results of {name} differ by {error:.3f}")
    tutti_us, nccl_us = (microseconds(comm, step, calls) for step in steps)
    if comm.rank == 0:
        print(f"{comm.size},{name},{tutti_us:.2f},{nccl_us:.2f},{nccl_us / tutti_us:.2f}", flush=True)


def main() -> None:
    os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    comm = tutti.Communicator.from_env()
    torch.cuda.set_device(comm.rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    if comm.rank == 0:
        print("ranks,call,width,tokens,tutti_us,nccl_us,ratio")
    for width in 4096, 8192:
        norm = tutti.serving.AllReduceNorm(comm, width, torch.bfloat16, "cuda")
        for tokens in 1, 4, 16, 64, 256:
            compare(comm, f"all_reduce_norm,{width},{tokens}", norm_steps(norm, width, tokens), 100)
    for tokens in 1, 8, 32, 128, 2048:
        compare(comm, f"dispatch_combine,{EXPERT_WIDTH},{tokens}", expert_steps(comm, tokens), 20 if tokens <= 128 else 2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
