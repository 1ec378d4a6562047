"""Times two costs of the backends for PyTorch on a GPU, in turns: the host's time for a call, and a step that communication bounds.

    tutti run -n 2 -- python benches/backend_costs.py nccl tutti

The step is FSDP2's, on 8 layers of 8,192 x 8,192 in bf16 with a batch of 16. With no GPU it makes a dry run on small layers.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()) if ON_GPU else torch.device("cpu")
WIDTH = 8192 if ON_GPU else 64
ROUNDS = 15
# Too few to fill a launch queue.
BURST = 32


def settle() -> None:
    if ON_GPU:
        torch.cuda.synchronize()
    dist.barrier()


def host_time(group: dist.ProcessGroup, is_async: bool) -> Callable[[], float]:
    data = torch.zeros(256, device=DEVICE)

    def measure() -> float:
        start = time.perf_counter()
        for _ in range(BURST):
            work = dist.all_reduce(data, group=group, async_op=is_async)
            if work is not None:
                work.wait()
        return (time.perf_counter() - start) / BURST

    return measure


def fsdp_step(group: dist.ProcessGroup) -> Callable[[], float]:
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False, device=DEVICE, dtype=torch.bfloat16) for _ in range(8)]
    model = torch.nn.Sequential(*layers)
    for module in [*layers, model]:
        fully_shard(module, mesh=DeviceMesh.from_group(group, DEVICE.type))
    batch = torch.randn(16, WIDTH, device=DEVICE, dtype=torch.bfloat16)

    def measure() -> float:
        start = time.perf_counter()
        model(batch).sum().backward()
        model.zero_grad()
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return measure


def main() -> None:
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("gloo")
    groups = {backend: cast(dist.ProcessGroup, dist.new_group(backend=backend)) for backend in sys.argv[1:]}
    costs: dict[str, Callable[[dist.ProcessGroup], Callable[[], float]]] = {
        "the host's time for a blocking all-reduce": lambda group: host_time(group, False),
        "the host's time for an asynchronous one and its wait": lambda group: host_time(group, True),
        "a step of FSDP2": fsdp_step,
    }
    for name, prepare in costs.items():
        measures = {backend: prepare(group) for backend, group in groups.items()}
        times: dict[str, list[float]] = {backend: [] for backend in groups}
        for _ in range(ROUNDS):
            for backend, measure in measures.items():
                settle()
                times[backend].append(measure())
        if dist.get_rank() == 0:
            cells = (f"{backend} {1e6 * statistics.median(own):.1f} us" for backend, own in times.items())
            print(f"{name}: {', '.join(cells)}", flush=True)
    settle()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
