"""A pool of Python threads that Ctrl-C cannot wedge.

`concurrent.futures` takes and releases its locks in Python code. An interrupt between the two leaves one held, and the
pool's shutdown then waits for ever. Here each exchange with a thread is one call into C.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, Generic, TypeVar

R = TypeVar("R")

_THREAD_NAME = "featuredb"


class PendingCall(Generic[R]):
    """One thread at a time may wait for it. No frame that an error passes through may refer to the call: that cycle
    would keep the error's frames, with their buffers and files, until the collector runs."""

    def __init__(self, function: Callable[[], R], ended: queue.SimpleQueue | None) -> None:
        self._function: Callable[[], R] | None = function
        self._ended = ended
        self._value: Any = None
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        assert self._function is not None
        try:
            self._end(self._function(), None)
        except BaseException as error:
            self._end(None, error)
        del self

    def cancel(self) -> None:
        self._end(None, CancelledError())

    def _end(self, value: Any, error: BaseException | None) -> None:
        self._value = value
        self._error = error
        self._function = None
        self._unfinished.release()
        ended, self._ended = self._ended, None
        if ended is not None:
            ended.put(self)

    def result(self) -> R:
        if self._function is not None:
            self._unfinished.acquire()
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            del self


class Workers:
    """Up to `count` threads, which begin the calls in their order. They also end with this object, and at exit."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._calls: queue.SimpleQueue[PendingCall | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._finalizer = weakref.finalize(self, _stop, self._calls, self._threads, must_wait=False)

    def submit(
        self, function: Callable[..., R], *arguments: Any, ended: queue.SimpleQueue | None = None
    ) -> PendingCall[R]:
        """The call is put on `ended`, if that is given, once it has its result."""
        if not self._finalizer.alive:
            raise RuntimeError("these threads have stopped")
        if len(self._threads) < self._count:
            thread = threading.Thread(target=_serve, args=(self._calls,), name=_THREAD_NAME, daemon=True)
            self._threads.append(thread)
            thread.start()
        call = PendingCall(partial(function, *arguments), ended)
        self._calls.put(call)
        return call

    def stop(self, *, must_wait: bool = True) -> None:
        """Cancels the calls that have not begun, and waits for the others.

        Without `must_wait`, a thread of any pool does not wait. That is for a generator's `finally`, which the
        collector may run on the very thread that those calls are waiting for.
        """
        _stop(self._calls, self._threads, must_wait)
        self._finalizer.detach()


def _serve(calls: queue.SimpleQueue[PendingCall | None]) -> None:
    for call in iter(calls.get, None):
        call.run()
        del call  # an idle thread must not keep a result
    calls.put(None)  # for the next thread


def _stop(calls: queue.SimpleQueue[PendingCall | None], threads: list[threading.Thread], must_wait: bool) -> None:
    with contextlib.suppress(queue.Empty):
        for call in iter(calls.get_nowait, None):
            call.cancel()
    calls.put(None)
    current = threading.current_thread()
    if must_wait or current.name != _THREAD_NAME:
        for thread in threads:
            if thread is not current and thread.is_alive():
                thread.join()
