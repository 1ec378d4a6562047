"""Sends and receives of tensors. CUDA tensors pass through host memory."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from tutti import Communicator, InvalidArgumentError, InvalidUsageError, RankTimeoutError, Request, TuttiError
from tutti.distributed._runner import Runner
from tutti.distributed._work import Done
from tutti.distributed._worker import Worker

# PyTorch's tags are signed.
TAG_BITS = (1 << 32) - 1


class Transfer(Done):
    """A send or a receive. `deliver` follows its request, once."""

    def __init__(self, tensor: torch.Tensor, mail: "Mail", deliver: Callable[[], object] | None = None) -> None:
        super().__init__([tensor])
        self.request: Future[Request] = Future()
        self._mail, self._deliver, self._source = mail, deliver, -1

    def wait(self, timeout: timedelta | None = None) -> bool:
        """No time, or none at all, stands for the group's timeout. After a shorter one the call goes on."""
        start = time.monotonic()
        while timeout and not self._is_over():
            if (waited := time.monotonic() - start) > timeout.total_seconds():
                raise RankTimeoutError(f"the call is still under way after {timeout}")
            time.sleep(min(waited / 8, 0.002))
        try:
            # Only so may it write the caller's tensor, whatever mode that was made in.
            with torch.inference_mode():
                status = self.request.result().wait()
                if self._deliver:
                    self._deliver()
        except TuttiError as error:
            self._mail.runner.translate(error)
            raise
        finally:
            self._mail.open.discard(self)
        self._deliver, self._source = None, -1 if status is None else status.source
        return True

    def _is_over(self) -> bool:
        return self.request.done() and (self.request.exception() is not None or self.request.result().is_done())

    def is_completed(self) -> bool:
        if not self._is_over():
            return False
        # That delivers the data.
        self.exception()
        return True

    def exception(self) -> BaseException | None:
        try:
            if self._is_over():
                self.wait()
        except TuttiError as error:
            return error
        return None

    def _source_rank(self) -> int:
        self.wait()
        return self._source

    def source_rank(self) -> int:
        return self._source_rank()

    def get_future(self) -> torch.futures.Future[Any]:
        signal = self._new_future()

        def settle() -> None:
            with suppress(TuttiError):
                self.wait()
            signal.set_result(None)

        self._mail.runner.callbacks.submit(settle)
        # Only an exception from a callback fails a future in a way that C++ can see.
        return signal.then(lambda _: self.result())


def refuse_capture(tensor: torch.Tensor) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidUsageError("the backend's sends and receives pass through the host, so a graph cannot capture them")


class Mail:
    def __init__(self, comm: Communicator, runner: Runner) -> None:
        self._comm, self.runner = comm, runner
        # It starts sends in order, each once its data is on the host.
        self.sender = Worker("sends")
        # A call keeps its tensor, even if its handle is dropped.
        self.open: set[Transfer] = set()
        self._sends: list[Transfer] = []

    def _check(self, name: str, peer: int | None, tensor: torch.Tensor) -> None:
        refuse_capture(tensor)
        if peer is not None and not 0 <= peer < self._comm.size:
            raise InvalidArgumentError(f"`{name}` is {peer}, but the group's ranks are 0 to {self._comm.size - 1}")

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Transfer:
        self._check("dst", peer, tensor)
        while self._sends and self._sends[0].is_completed():
            self._sends.pop(0)
        transfer, message = Transfer(tensor, self), tensor.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

        def start() -> None:
            try:
                if copied is not None:
                    copied.synchronize()
                transfer.request.set_result(self._comm.send(message, peer, tag=tag & TAG_BITS, blocking=False))
            except Exception as error:  # noqa: BLE001
                transfer.request.set_exception(error)

        is_next = copied is None and (not self._sends or self._sends[-1].request.done())
        self._sends.append(transfer)
        if is_next:
            start()
        else:
            self.sender.submit(start)
        return transfer

    def receive(self, tensor: torch.Tensor, source: int | None, tag: int) -> Transfer:
        self._check("src", source, tensor)
        message = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_cuda else tensor
        transfer = Transfer(tensor, self, partial(tensor.detach().copy_, message) if tensor.is_cuda else None)
        transfer.request.set_result(self._comm.receive(message, source, tag=tag & TAG_BITS, blocking=False))
        self.open.add(transfer)
        return transfer

    def finish(self, seconds: float | None) -> bool:
        """Cancels the receives that nothing has matched, waits for the rest, and returns whether that happened in time."""
        unfinished = [transfer for transfer in list(self.open) if not transfer.request.result().cancel()]
        try:
            for transfer in [*self._sends, *unfinished]:
                transfer.wait(None if seconds is None else timedelta(seconds=seconds))
        except TuttiError:
            return False
        return True
