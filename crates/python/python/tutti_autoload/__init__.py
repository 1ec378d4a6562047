"""The entry points that PyTorch and vLLM run when they start. They load nothing else until Tutti is used."""

import os
from typing import Any


def create(options: Any, _backend_options: Any) -> Any:
    from tutti.distributed._loading import backend

    ranks = options.global_ranks_in_group or range(options.group_size)
    return backend().Backend(options.store, options.group_rank, list(ranks), options.timeout)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("tutti", create, extended_api=True, devices=["cpu", "cuda"])


def register_with_vllm() -> None:
    """vLLM runs every plug-in that is installed, so this one waits to be asked."""
    match os.environ.get("TUTTI_VLLM", "").lower():
        case "" | "0" | "off":
            pass
        case "1" | "on":
            from tutti.vllm import install

            install()
        case other:
            raise ValueError(f"TUTTI_VLLM={other} is not valid: it takes 1 or 0")
