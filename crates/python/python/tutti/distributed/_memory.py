"""Tutti's own GPU memory, as an allocator for PyTorch's pools. Large calls on it go direct between processes."""

import functools
from typing import Any

import torch

from tutti.distributed._loading import backend


@functools.cache
def allocator() -> Any:
    return torch.cuda.CUDAPluggableAllocator(str(backend().__file__), "tutti_torch_allocate", "tutti_torch_free").allocator()


@functools.cache
def pool(_gpu: int) -> torch.cuda.MemPool:
    """It belongs to the GPU that is current when it is made."""
    return torch.cuda.MemPool(allocator())


def allocate(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.cuda.device(device), torch.cuda.use_mem_pool(pool(torch.cuda.current_device())):
        return torch.empty(size, dtype=dtype, device=device)
