"""Collective communication on NumPy, PyTorch and CuPy arrays, and on anything with DLPack or the buffer protocol.

>>> import array, tutti
>>> def total(comm):
...     data = array.array("i", [comm.rank])
...     comm.all_reduce(data)
...     return data[0]
>>> tutti.spawn(4, total)
[6, 6, 6, 6]

For `torch.distributed`, pass "tutti" to `init_process_group`. That needs no import. `tutti.serving` has the
serving calls as PyTorch's operators.
"""

from tutti._native import (
    AllReduceNorm,
    Communicator,
    Experts,
    Request,
    Status,
    Symmetric,
    __version__,
    unique_id,
    wait_all,
    wait_any,
)
from tutti._spawn import spawn
from tutti.errors import (
    AbortedError,
    CudaError,
    InvalidArgumentError,
    InvalidUsageError,
    LeftOutError,
    MismatchError,
    NoQuorumError,
    OutOfMemoryError,
    RankDiedError,
    RankLeftError,
    RankTimeoutError,
    TuttiError,
    UnavailableError,
    UnsupportedTypeError,
)

__all__ = [
    "AbortedError",
    "AllReduceNorm",
    "Communicator",
    "CudaError",
    "Experts",
    "InvalidArgumentError",
    "InvalidUsageError",
    "LeftOutError",
    "MismatchError",
    "NoQuorumError",
    "OutOfMemoryError",
    "RankDiedError",
    "RankLeftError",
    "RankTimeoutError",
    "Request",
    "Status",
    "Symmetric",
    "TuttiError",
    "UnavailableError",
    "UnsupportedTypeError",
    "__version__",
    "spawn",
    "unique_id",
    "wait_all",
    "wait_any",
]
