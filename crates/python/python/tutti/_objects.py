"""What the communicator does with objects that are no arrays: numbers, pickles, new outputs and awaiting."""

import asyncio
import pickle
from collections.abc import Sequence
from itertools import accumulate
from numbers import Number
from typing import Any

from tutti._native import Communicator, Request
from tutti.errors import InvalidArgumentError, UnsupportedTypeError


def boxed(number: Any) -> Any:
    """An array of one element, if this is a number. Python's own are int64, float64 and bool."""
    if not isinstance(number, Number):
        return None
    if hasattr(number, "reshape"):
        return number.reshape(1)
    box: Any = memoryview(bytearray(1 if isinstance(number, bool) else 8))
    box = box.cast("?" if isinstance(number, bool) else "q" if isinstance(number, int) else "d")
    try:
        box[0] = number
    except (TypeError, ValueError):
        raise UnsupportedTypeError(f"{number!r} is neither a float nor an integer of 64 bits; pass an array") from None
    return box


def first(array: Any) -> Any:
    return array[0]


def listed(array: Any) -> list[Any]:
    return list(array)


def empty_like(array: Any, shape: list[int]) -> Any:
    """A new array of the same library, type and device."""
    if hasattr(array, "new_empty"):
        return array.new_empty(shape)
    if isinstance(array, memoryview) and 0 not in shape:
        view: Any = memoryview(bytearray(array.nbytes // len(array) * shape[0]))
        return view.cast(array.format, shape)
    if type(array).__module__.partition(".")[0] in ("numpy", "cupy"):
        return type(array)(shape, array.dtype)
    raise InvalidArgumentError(f"`output` is needed, since Tutti cannot make a {type(array).__name__}")


async def completion(request: Request) -> Any:
    pause = 0.0
    while not request._poll():
        await asyncio.sleep(pause)
        pause = min(2 * pause + 1e-5, 1e-3)
    return request.wait()


def _unpickled(whole: bytearray, sizes: Sequence[int]) -> list[Any]:
    return [pickle.loads(memoryview(whole)[end - size : end]) for size, end in zip(sizes, accumulate(sizes))]


def broadcast(comm: Communicator, value: Any, root: int) -> Any:
    data = pickle.dumps(value) if comm.rank == root else b""
    size = comm.broadcast(len(data), root=root)
    if comm.rank == root:
        comm.broadcast(data, root=root)
        return value
    return pickle.loads(comm.broadcast(bytearray(size), root=root))


def all_gather(comm: Communicator, value: Any) -> list[Any]:
    data = pickle.dumps(value)
    sizes = comm.all_gather(len(data))
    return _unpickled(comm.all_gather(data, bytearray(sum(sizes)), counts=sizes), sizes)


def gather(comm: Communicator, value: Any, root: int) -> list[Any] | None:
    data = pickle.dumps(value)
    sizes = comm.all_gather(len(data))
    whole = comm.gather(data, bytearray(sum(sizes)) if comm.rank == root else None, root=root, counts=sizes)
    return None if whole is None else _unpickled(whole, sizes)


def scatter(comm: Communicator, values: Sequence[Any] | None, root: int) -> Any:
    parts = [pickle.dumps(value) for value in values or ()] if comm.rank == root else []
    if comm.rank == root and len(parts) != comm.size:
        raise InvalidArgumentError(f"`values` has {len(parts)} objects; give the root one for each of {comm.size} ranks")
    sizes = broadcast(comm, [len(part) for part in parts], root)
    return pickle.loads(comm.scatter(b"".join(parts), bytearray(sizes[comm.rank]), root=root, counts=sizes))
