"""An operator takes only tensors and numbers, so it finds its object by a number."""

import itertools
import weakref
from typing import Any

import torch

from tutti import Communicator, InvalidUsageError

GROUP = 128

_handles: weakref.WeakValueDictionary[int, "Handle"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Handle:
    def __init__(self, comm: Communicator, device: torch.device | str) -> None:
        device = torch.device(device)
        self.comm, self.on_gpu, self.number = comm, device.type == "cuda", next(_numbers)
        if self.on_gpu:
            comm.attach(torch.cuda.current_device() if device.index is None else device.index)
        _handles[self.number] = self


def find(number: int) -> Any:
    if (handle := _handles.get(number)) is None:
        raise InvalidUsageError("this graph uses an object of `tutti.serving` that has been dropped")
    return handle


def groups_in(width: int) -> int:
    return (width + GROUP - 1) // GROUP
