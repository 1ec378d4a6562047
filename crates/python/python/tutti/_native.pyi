from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, Protocol, Self, TypeAlias, final

from typing_extensions import Buffer

__all__ = [
    "AllReduceNorm",
    "Communicator",
    "Experts",
    "Request",
    "Status",
    "Symmetric",
    "__version__",
    "unique_id",
    "wait_all",
    "wait_any",
]

class _HasDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

class _HasCudaInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

class _HasInterface(Protocol):
    @property
    def __array_interface__(self) -> Any: ...

_Array: TypeAlias = _HasDLPack | _HasCudaInterface | _HasInterface | Buffer
# The output, or for a number what has become of it. With `blocking=False`, a request whose `wait` returns that.
_Result: TypeAlias = Any
_Op: TypeAlias = Literal["sum", "product", "prod", "min", "max", "average", "avg", "mean", "and", "or", "xor"]
_Counts: TypeAlias = Sequence[int] | None
# A stream of PyTorch or CuPy, anything with `__cuda_stream__`, or a raw handle.
_Stream: TypeAlias = object

__version__: str

def unique_id() -> bytes: ...
def wait_any(requests: Sequence[Request]) -> int | None: ...
def wait_all(requests: Sequence[Request]) -> list[Any]: ...

@final
class Status:
    @property
    def source(self) -> int: ...
    @property
    def tag(self) -> int: ...
    @property
    def count(self) -> int: ...
    def __eq__(self, other: object, /) -> bool: ...

@final
class Request:
    def is_done(self) -> bool: ...
    def _poll(self) -> bool: ...
    def wait(self) -> Any: ...
    def cancel(self) -> bool: ...
    def __await__(self) -> Generator[Any, None, Any]: ...

@final
class Symmetric:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def pointers(self) -> list[int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def peer(self, rank: int) -> Symmetric: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Communicator:
    @staticmethod
    def from_env(*, timeout: float | None = None) -> Communicator: ...
    @staticmethod
    def join(id: bytes, rank: int, size: int, *, timeout: float | None = None) -> Communicator: ...
    @staticmethod
    def _join_unless(id: bytes, rank: int, size: int, timeout: float, gives_up: Callable[[], bool]) -> Communicator: ...
    def _handle(self) -> int: ...
    @staticmethod
    def _from_handle(handle: int) -> Communicator: ...
    @staticmethod
    def local(size: int, *, timeout: float | None = None) -> list[Communicator]: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> int | None: ...
    @property
    def last_protocol(self) -> Literal["inline", "staged", "direct"] | None: ...
    @property
    def parent_ranks(self) -> list[int]: ...
    def attach(self, device: int) -> None: ...
    def all_reduce(
        self,
        input: _Array | float,
        output: _Array | None = None,
        *,
        op: _Op = "sum",
        scale: _Array | None = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def reduce(
        self,
        input: _Array | float,
        output: _Array | None = None,
        *,
        root: int,
        op: _Op = "sum",
        scale: _Array | None = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def scan(
        self,
        input: _Array | float,
        output: _Array | None = None,
        *,
        op: _Op = "sum",
        scale: _Array | None = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def exclusive_scan(
        self,
        input: _Array | float,
        output: _Array | None = None,
        *,
        op: _Op = "sum",
        scale: _Array | None = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def broadcast(self, data: _Array | float, *, root: int, stream: _Stream = None, blocking: bool = True) -> _Result: ...
    def all_gather(
        self,
        input: _Array | float,
        output: _Array | None = None,
        *,
        counts: _Counts = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def reduce_scatter(
        self,
        input: _Array,
        output: _Array | None = None,
        *,
        op: _Op = "sum",
        scale: _Array | None = None,
        counts: _Counts = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def gather(
        self,
        input: _Array | float,
        output: _Array | None = None,
        *,
        root: int,
        counts: _Counts = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def scatter(
        self,
        input: _Array | None,
        output: _Array,
        *,
        root: int,
        counts: _Counts = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def all_to_all(
        self,
        input: _Array,
        output: _Array | None = None,
        *,
        send_counts: _Counts = None,
        receive_counts: _Counts = None,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def all_to_all_counted(
        self,
        input: _Array,
        output: _Array,
        *,
        send_counts: _Array,
        receive_counts: _Array,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def send(
        self,
        data: _Array,
        to: int,
        *,
        tag: int = 0,
        synchronous: bool = False,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def receive(
        self,
        data: _Array,
        source: int | None = None,
        *,
        tag: int | None = 0,
        up_to: bool = False,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def send_receive(
        self,
        input: _Array,
        to: int,
        output: _Array,
        source: int | None,
        *,
        tag: int = 0,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def exchange(
        self,
        sends: Sequence[tuple[_Array, int]],
        receives: Sequence[tuple[_Array, int | None]],
        *,
        tag: int = 0,
        stream: _Stream = None,
        blocking: bool = True,
    ) -> _Result: ...
    def send_object(self, value: object, to: int, *, tag: int = 0, blocking: bool = True) -> _Result: ...
    def probe(self, source: int | None = None, *, tag: int | None = None, blocking: bool = True) -> Status | None: ...
    def receive_object(self, source: int | None = None, *, tag: int | None = 0) -> Any: ...
    def broadcast_object(self, value: object = None, *, root: int) -> Any: ...
    def all_gather_object(self, value: object) -> list[Any]: ...
    def gather_object(self, value: object, *, root: int) -> list[Any] | None: ...
    def scatter_object(self, values: Sequence[object] | None = None, *, root: int) -> Any: ...
    def has_send_from(self, rank: int) -> bool: ...
    def barrier(self, *, blocking: bool = True) -> _Result: ...
    def symmetric(self, shape: int | Sequence[int], dtype: object, *, gpu: bool = False) -> Symmetric: ...
    def split(self, colour: int | None, /, key: int = 0) -> Communicator | None: ...
    def duplicate(self) -> Communicator: ...
    def shrink(self, without: Sequence[int] | None = None) -> Communicator: ...
    def grow(self, id: bytes | None, size: int) -> Communicator: ...
    def check(self) -> None: ...
    def synchronize(self) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_outcome: object) -> None: ...

@final
class AllReduceNorm:
    def __new__(cls, comm: Communicator, width: int, dtype: object, *, gpu: bool = False) -> Self: ...
    def run(
        self,
        input: _Array,
        output: _Array | None = None,
        *,
        residual: _Array | None = None,
        new_residual: _Array | None = None,
        bias: _Array | None = None,
        weight: _Array | None = None,
        epsilon: float = 1e-6,
        weight_offset: float = 0.0,
        quantized: _Array | None = None,
        scales: _Array | None = None,
        scaling: Literal["static", "row", "group"] = "static",
        stream: _Stream = None,
    ) -> None: ...

@final
class Experts:
    def __new__(
        cls,
        comm: Communicator,
        experts: int,
        top_k: int,
        width: int,
        dtype: object,
        max_tokens: int,
        *,
        max_rows: int | None = None,
        alignment: int = 1,
        max_payload_bytes: int = 256,
        gpu: bool = False,
    ) -> Self: ...
    @property
    def local_experts(self) -> int: ...
    @property
    def max_rows(self) -> int: ...
    def dispatch(
        self,
        input: _Array | None = None,
        ids: _Array | None = None,
        *,
        payloads: Sequence[_Array] = ...,
        quantize: bool = False,
        rows: _Array | None = None,
        scales: _Array | None = None,
        payload_outputs: Sequence[_Array] = ...,
        counts: _Array | None = None,
        offsets: _Array | None = None,
        origins: _Array | None = None,
        half: Literal["send", "receive"] | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def combine(
        self,
        rows: _Array | None = None,
        offsets: _Array | None = None,
        origins: _Array | None = None,
        *,
        ids: _Array | None = None,
        weights: _Array | None = None,
        output: _Array | None = None,
        half: Literal["send", "receive"] | None = None,
        stream: _Stream = None,
    ) -> None: ...
