"""PyTorch's process group. Its methods have the names and arguments that PyTorch calls, from Python and from C++."""

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tutti import InvalidArgumentError
from tutti.distributed._lists import joined, only, room_for, sizes_if_uneven, spread
from tutti.distributed._mail import Mail
from tutti.distributed._meeting import meet
from tutti.distributed._runner import Runner
from tutti.distributed._work import Done, Several

SUM = dist.ReduceOp.SUM
# By the numbers of PyTorch's operators.
OPS = ("sum", "average", "product", "min", "max", "and", "or", "xor")
# What an exit or a shutdown gives the calls that nobody has waited for, in seconds.
GRACE = 2.0

LIVE: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


def reduction(opts: Any, tensor: Tensor) -> dict[str, Any]:
    """The communicator's keywords for PyTorch's operator."""
    op: Any = SUM if opts is None else opts.reduceOp
    if op == SUM:
        return {}
    if (number := int(op.op)) < len(OPS):
        return {"op": OPS[number]}
    factor, dtype = op.__getstate__()[1], tensor.dtype.to_real()
    if isinstance(factor, Tensor):
        if factor.is_cuda:
            factor.record_stream(torch.cuda.current_stream(factor.device))
        return {"scale": factor.to(tensor.device, dtype)}
    return {"scale": torch.full((1,), factor, dtype=dtype, device=tensor.device)}


class ProcessGroup(dist.ProcessGroup):
    """One group serves CPU and CUDA tensors. `comm` is its communicator, as for symmetric memory."""

    def __init__(self, store: Any, rank: int, global_ranks: list[int], timeout: timedelta) -> None:
        super().__init__(rank, len(global_ranks))
        self.comm = meet(store, rank, len(global_ranks), timeout)
        self._runner = Runner(self.comm, global_ranks)
        self._mail = Mail(self.comm, self._runner)
        self._store, self._name, self._description, self._process = store, "", "", os.getpid()
        # The calls since `_start_coalescing`.
        self._coalesced: list[Done] | None = None
        LIVE.add(self)

    def _run(self, call: Callable[[], None], outputs: list[Tensor], inputs: Sequence[Tensor], opts: Any) -> Done:
        return self._noted(self._runner.run(call, outputs, inputs, opts is None or opts.asyncOp))

    def _noted(self, work: Done) -> Done:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _short_form(self, name: str, *arguments: Any) -> Any:
        """PyTorch's own method makes the lists and the options, and calls back."""
        return getattr(dist.ProcessGroup, name)(self, *(argument for argument in arguments if argument is not None))

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        if isinstance(tensors, Tensor) or not isinstance(opts, dist.AllreduceOptions):
            return self._short_form("allreduce", [tensors] if isinstance(tensors, Tensor) else tensors, opts)
        tensor = only("tensors", tensors)
        return self._run(partial(self._all_reduce, tensor, opts), [tensor], (), opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Done:
        def call() -> None:
            for tensor in tensors:
                self._all_reduce(tensor, opts)

        return self._run(call, tensors, (), opts)

    def _all_reduce(self, tensor: Tensor, opts: Any) -> None:
        dense = tensor.to_dense() if tensor.is_sparse else tensor
        self.comm.all_reduce(dense, **reduction(opts, tensor))
        if dense is not tensor:
            tensor.copy_(dense.to_sparse(tensor.sparse_dim()))

    def reduce(self, tensors: list[Tensor], opts: Any) -> Done:  # type: ignore[override]
        tensor = only("tensors", tensors)
        return self._run(lambda: self.comm.reduce(tensor, root=opts.rootRank, **reduction(opts, tensor)), tensors, (), opts)

    def broadcast(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        if isinstance(tensors, Tensor) or opts is None:
            return self._short_form("broadcast", tensors, opts)
        call = partial(self.comm.broadcast, only("tensors", tensors), root=opts.rootRank)
        return self._run(call, tensors, (), opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Done:  # type: ignore[override]
        return self._gather_lists([only("outputs", outputs)], [only("inputs", inputs)], opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Done:
        """`outputs` has a list for each rank."""
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise InvalidArgumentError(f"each of `output_tensor_lists` needs {len(inputs)} tensors, one for each input")
        return self._gather_lists([list(of_input) for of_input in zip(*outputs)], inputs, opts)

    def _gather_lists(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Done:
        def call() -> None:
            for shards, own in zip(outputs, inputs):
                whole = room_for("tensor_list", shards, self.comm.size, own)
                self.comm.all_gather(own, whole, counts=sizes_if_uneven(shards))
                spread(whole, shards)

        return self._run(call, list(chain(*outputs)), inputs, opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Done:
        return self._run(partial(self.comm.all_gather, input, output), [output], [input], opts)

    def allgather_into_tensor_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Done:
        def call() -> None:
            for input, output in zip(inputs, outputs, strict=True):
                self.comm.all_gather(input, output)

        return self._run(call, outputs, inputs, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Done:  # type: ignore[override]
        output, shards = only("outputs", outputs), only("inputs", inputs)

        def call() -> None:
            whole = joined("input_list", shards, self.comm.size, output)
            self.comm.reduce_scatter(whole, output, counts=sizes_if_uneven(shards), **reduction(opts, output))

        return self._run(call, outputs, shards, opts)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Done:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def reduce_scatter_tensor_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Done:
        def call() -> None:
            for input, output in zip(inputs, outputs, strict=True):
                self.comm.reduce_scatter(input, output, **reduction(opts, output))

        return self._run(call, outputs, inputs, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Done:  # type: ignore[override]
        own, shards = only("inputs", inputs), only("outputs", outputs) if opts.rootRank == self.comm.rank else None

        def call() -> None:
            if shards is None:
                self.comm.gather(own, root=opts.rootRank)
                return
            whole = room_for("gather_list", shards, self.comm.size, own, are_even=True)
            self.comm.gather(own, whole, root=opts.rootRank)
            spread(whole, shards)

        return self._run(call, shards or [], inputs, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Done:  # type: ignore[override]
        own, shards = only("outputs", outputs), only("inputs", inputs) if opts.rootRank == self.comm.rank else None

        def call() -> None:
            whole = None if shards is None else joined("scatter_list", shards, self.comm.size, own, are_even=True)
            self.comm.scatter(whole, own, root=opts.rootRank)

        return self._run(call, outputs, shards or [], opts)

    def alltoall_base(
        self, output: Tensor, input: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], opts: Any = None
    ) -> Done:
        sent, received = list(input_splits) or None, list(output_splits) or None
        call = partial(self.comm.all_to_all, input, output, send_counts=sent, receive_counts=received)
        return self._run(call, [output], [input], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Done:
        def call() -> None:
            whole = joined("input_tensor_list", inputs, self.comm.size, None)
            result = room_for("output_tensor_list", outputs, self.comm.size, whole)
            sent, received = ([shard.numel() for shard in shards] for shards in (inputs, outputs))
            self.comm.all_to_all(whole, result, send_counts=sent, receive_counts=received)
            spread(result, outputs)

        return self._run(call, outputs, inputs, opts)

    def barrier(self, opts: Any = None) -> Done:
        """Once the group has had CUDA tensors, it also waits for their calls and for the current stream, as NCCL's does."""
        end = None
        if self.comm.device is not None:
            token = torch.zeros(1, device=torch.device("cuda", self.comm.device))
            self._runner.run(lambda: self.comm.all_reduce(token), [token], (), is_async=False)
            end = torch.cuda.current_stream(token.device).record_event()

        def call() -> None:
            if end is not None:
                end.synchronize()
                self.comm.check()
            self.comm.barrier()

        return self._run(call, [], (), opts)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Done:
        return self._noted(self._mail.send(only("tensors", tensors), dstRank, tag))

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Done:
        return self._noted(self._mail.receive(only("tensors", tensors), srcRank, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Done:
        return self.recv(tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Done:
        works, self._coalesced = self._coalesced or [], None
        return Several(works)

    # From PyTorch 2.13 on, these have new names.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced  # type: ignore[assignment]
    reduce_scatter_single = _reduce_scatter_base  # type: ignore[assignment]
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced  # type: ignore[assignment]
    all_to_all_single = alltoall_base  # type: ignore[assignment]

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Done:  # type: ignore[override]
        whole = output if opts.rootRank == self.comm.rank else None
        call = partial(self.comm.gather, input, whole, root=opts.rootRank)
        return self._run(call, [] if whole is None else [whole], [input], opts)

    def abort(self) -> None:
        self.comm.abort()
        self.shutdown()

    def shutdown(self, grace: float | None = None) -> None:
        """Waits for the collectives and sends that are under way, and leaves. Receives that nothing has matched are cancelled."""
        if self not in LIVE or os.getpid() != self._process:
            return
        LIVE.remove(self)
        if not self._mail.finish(grace):
            self.comm.abort()
        for workers, seconds in [([self._runner.worker, self._mail.sender], grace), (self._runner.callbacks.all, GRACE)]:
            for worker in workers:
                if not worker.finish(seconds):
                    self.comm.abort()
                    worker.finish(GRACE)
        self.comm.close()

    # The rest stands in for the C++ backend that a group usually has.

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False, supports_shrinking=False)

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return "tutti"

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description


@atexit.register
def shut_down_all() -> None:
    """A thread that returned from a call while the interpreter ended could crash the process."""
    for group in list(LIVE):
        group.shutdown(GRACE)
