"""Runs a group's collectives in the order that they were made, each on a thread or a stream."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from tutti import Communicator, TuttiError
from tutti.distributed._work import Done, OnStream, OnThread, Outcome
from tutti.distributed._worker import CallbackPool, Worker


class Runner:
    def __init__(self, comm: Communicator, global_ranks: list[int]) -> None:
        self._comm, self._global_ranks = comm, global_ranks
        self.worker = Worker("collectives")
        self.callbacks = CallbackPool()
        # That of the worker's latest job.
        self._latest: Outcome | None = None
        self._stream: torch.cuda.Stream | None = None

    def run(
        self, call: Callable[[], None], outputs: list[torch.Tensor], inputs: Iterable[torch.Tensor], is_async: bool
    ) -> Done:
        """`call` makes blocking calls on CPU tensors, or enqueues those on CUDA tensors on the current stream."""
        tensors = [*outputs, *inputs]
        try:
            if tensors and tensors[0].is_cuda:
                return self._on_gpu(call, outputs, tensors, is_async)
            if is_async:
                return self._on_worker(call, outputs)
            self._catch_up()
            call()
        except TuttiError as error:
            self.translate(error)
            raise
        return Done(outputs)

    def translate(self, error: BaseException) -> BaseException:
        """Says who the ranks at fault are in the whole job."""
        if isinstance(error, TuttiError) and any(self._global_ranks[rank] != rank for rank in error.ranks):
            names = (f"rank {rank} of this group is global rank {self._global_ranks[rank]}" for rank in error.ranks)
            error.args = (f"{error} ({'; '.join(names)})",)
        return error

    def settle(self, outcome: Outcome, call: Callable[[], None]) -> None:
        """Makes a call for somebody who waits elsewhere."""
        try:
            # Only so may it write the caller's tensors, whatever mode they were made in.
            with torch.inference_mode():
                call()
        except Exception as error:  # noqa: BLE001
            outcome.set_exception(self.translate(error))
        else:
            outcome.set_result(None)

    def _catch_up(self) -> None:
        latest = self._latest
        if latest is not None and not latest.done():
            latest.exception()

    def _on_worker(self, call: Callable[[], None], outputs: list[torch.Tensor]) -> Done:
        outcome = self._latest = Outcome()
        self.worker.submit(partial(self.settle, outcome, call))
        return OnThread(outputs, outcome, self.callbacks)

    def _on_gpu(
        self, call: Callable[[], None], outputs: list[torch.Tensor], tensors: list[torch.Tensor], is_async: bool
    ) -> Done:
        device = tensors[0].device
        if self._comm.device is None:
            # The first call attaches, which is a collective on the host.
            self._catch_up()
        if not is_async:
            call()
            return Done(outputs)
        stream = self._stream = self._stream or torch.cuda.Stream(device, priority=-1)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            call()
        # The allocator then keeps their memory until the stream has passed, whatever becomes of the handle.
        for tensor in tensors:
            if not tensor.is_sparse:
                tensor.record_stream(stream)
        return OnStream(outputs, stream, self._check)

    def _check(self) -> None:
        try:
            self._comm.check()
        except TuttiError as error:
            self.translate(error)
            raise
