"""Registers the backend `tutti`. `import torch` runs this, so it loads nothing else until a group is made."""

from typing import Any


def create(options: Any, _backend_options: Any) -> Any:
    from tutti.distributed._loading import backend

    ranks = options.global_ranks_in_group or range(options.group_size)
    return backend().Backend(options.store, options.group_rank, list(ranks), options.timeout)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("tutti", create, extended_api=True, devices=["cpu", "cuda"])
