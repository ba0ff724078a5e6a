"""The worker's threads, on a host that may refuse to start another."""

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Threads(concurrent.futures.ThreadPoolExecutor):
    """Where no further thread can be started, work waits for one of those that there are."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        super().submit(int)  # so that there is one

    def submit(self, action: Callable[..., T], /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[T]":
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        with contextlib.suppress(RuntimeError):  # it queues the work before it tries to start a thread
            super().submit(run)
        return future
