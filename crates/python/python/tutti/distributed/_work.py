"""What a call returns."""

import concurrent.futures
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tutti.distributed._worker import CallbackPool
from tutti.errors import RankTimeoutError

Outcome = concurrent.futures.Future[None]


class Done(dist.Work):
    """A call that is over, or is on the caller's stream."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        future = self._new_future()
        future.set_result(self._tensors)
        return future

    def _new_future(self) -> torch.futures.Future[Any]:
        return torch.futures.Future(devices=list({tensor.device for tensor in self._tensors if tensor.is_cuda}))


class OnThread(Done):
    """A call that another thread makes."""

    def __init__(self, tensors: list[torch.Tensor], outcome: Outcome, callbacks: CallbackPool) -> None:
        super().__init__(tensors)
        self._outcome, self._callback_pool = outcome, callbacks

    def wait(self, timeout: timedelta | None = None) -> bool:
        """No time, or none at all, stands for the group's timeout. After a shorter one the call goes on."""
        try:
            self._outcome.result(timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise RankTimeoutError(f"the call is still under way after {timeout}") from None
        return True

    def is_completed(self) -> bool:
        return self._outcome.done()

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def get_future(self) -> torch.futures.Future[Any]:
        signal, tensors, outcome, callbacks = self._new_future(), self._tensors, self._outcome, self._callback_pool
        outcome.add_done_callback(lambda _: callbacks.submit(lambda: signal.set_result(None)))
        # Only an exception from a callback fails a future in a way that C++, and so DDP, can see.
        return signal.then(lambda _: (outcome.result(), tensors)[1])


class OnStream(Done):
    """A call on the group's own stream."""

    def __init__(self, tensors: list[torch.Tensor], stream: torch.cuda.Stream, check: Callable[[], None]) -> None:
        super().__init__(tensors)
        self._stream, self._end, self._check = stream, stream.record_event(), check

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Makes the current stream follow the call. The host does not wait."""
        torch.cuda.current_stream(self._stream.device).wait_event(self._end)
        self._check()
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def exception(self) -> BaseException | None:
        try:
            self._check()
        except RuntimeError as error:
            return error
        return None

    def get_future(self) -> torch.futures.Future[Any]:
        """It stands for the stream's work so far, so it is best asked for at once."""
        with torch.cuda.stream(self._stream):
            return super().get_future()


class Several(Done):
    """Calls that were coalesced."""

    def __init__(self, works: list[Done]) -> None:
        super().__init__([tensor for work in works for tensor in work._tensors])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> torch.futures.Future[Any]:
        if all(type(work) in (Done, OnStream) for work in self._works):
            self.wait()
            return super().get_future()
        together = torch.futures.collect_all([work.get_future() for work in self._works])
        return together.then(lambda all_done: [tensor for future in all_done.wait() for tensor in future.wait()])
