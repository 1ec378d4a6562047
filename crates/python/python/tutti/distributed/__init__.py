"""The `torch.distributed` backend. PyTorch finds it by itself; importing this also works where autoloading is off.

It is C++ over the C API, in `backend/`. `_build` compiles that, `_loading` loads it, `_meeting` makes a group's communicator,
and `_memory` has its allocator.
"""

import torch.distributed as dist

import tutti_autoload
from tutti import Communicator, InvalidArgumentError

__all__ = ["communicator"]


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator under a group, as for symmetric memory. The rank stays in it until this is closed or dropped too."""
    group = group or dist.distributed_c10d._get_default_group()
    for device in group._device_types:
        if isinstance(comm := getattr(group._get_backend(device), "comm", None), Communicator):
            return comm
    raise InvalidArgumentError(f"`group` has the backend {dist.get_backend(group)}, and not tutti")


tutti_autoload.register()
