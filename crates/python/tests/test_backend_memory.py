"""Calls on PyTorch's own GPU memory go direct where its lifetime is known, and that memory can still be given back."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import in_group, values, wait_until

import tutti.distributed

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() < (1 if "CUDA_MPS_PIPE_DIRECTORY" in os.environ else 2), reason="it needs two GPUs, or MPS"
)
# It spans several pieces of an expandable segment.
COUNT = 16 << 20


def protocol_of_sum(data, seed):
    data.copy_(values(seed + dist.get_rank(), 1024).repeat(COUNT // 1024))
    dist.all_reduce(data)
    assert torch.equal(data.cpu().view(-1, 1024), (values(seed, 1024) + values(seed + 1, 1024)).expand(COUNT // 1024, -1))
    return tutti.distributed.communicator().last_protocol


def await_direct(data, seed):
    comm = tutti.distributed.communicator()
    wait_until(lambda: comm.all_reduce(int(protocol_of_sum(data, seed) == "direct"), op="min"), "the call goes direct")


@pytest.mark.parametrize(
    "setting", ["PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=1"]
)
def test_segments_are_registered_as_they_come_and_go(setting, monkeypatch):
    monkeypatch.setenv(*setting.split("="))

    def body(rank):
        for seed in range(3):
            # The first is older than the group's first call.
            data = torch.empty(COUNT, device="cuda")
            await_direct(data, seed)
            dist.barrier()
            held = torch.cuda.mem_get_info()[0]
            dist.barrier()
            del data
            torch.cuda.empty_cache()
            wait_until(lambda held=held: torch.cuda.mem_get_info()[0] >= held + 3 * COUNT, "the memory is free")
            dist.barrier()

    in_group(2, body)


def test_the_backend_offers_its_allocator():
    def body(rank):
        device = torch.device("cuda", torch.cuda.current_device())
        backend, ordinary = dist.group.WORLD._get_backend(device), torch.empty(COUNT, device=device)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(backend.mem_allocator)):
            pooled = torch.empty(COUNT, device=device)
        backend.register_mem_pool(pool)
        await_direct(pooled, 0)
        assert backend.supports_tensor_alloc(device)
        await_direct(backend.allocate_tensor(COUNT, dtype=torch.float32, device=device), 1)
        assert {protocol_of_sum(ordinary, seed) for seed in range(3)} == {"staged"}

    in_group(2, body)
