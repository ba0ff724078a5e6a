"""Sitting out an outage: say so once, try again and again, and say when it is over."""

import os
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tunequeue.errors import OptionError, Unavailable
from tunequeue.util.text import duration

T = TypeVar("T")
RETRY_SECONDS = 0.25


def outage_seconds() -> float:
    setting = os.environ.get("TUNEQUEUE_OUTAGE_SECONDS") or "3600"
    try:
        return float(setting)
    except ValueError:
        raise OptionError(f"TUNEQUEUE_OUTAGE_SECONDS is {setting!r}. Give a number of seconds.") from None


class Outage:
    """Follows tries that may raise `Unavailable`. `announce` gets the trouble as it begins, and "" as it ends."""

    def __init__(self, announce: Callable[[str], None] = lambda trouble: None) -> None:
        self.seconds = 0.0  # that the present or last one has lasted
        self._announce = announce
        self._began: float | None = None

    @property
    def ongoing(self) -> bool:
        return self._began is not None

    @property
    def overdue(self) -> bool:
        return self.ongoing and self.seconds > outage_seconds()

    def failed(self, trouble: Unavailable) -> None:
        if self._began is None:
            self._began = time.monotonic()
            self._announce(str(trouble))
        self.seconds = time.monotonic() - self._began

    def succeeded(self) -> None:
        if self.ongoing:
            self._began = None
            self._announce("")

    def sit_out(self, action: Callable[[], T], interval: float = RETRY_SECONDS) -> T:
        """Repeat `action` until it succeeds. Raises `Unavailable` once the outage is overdue."""
        while True:
            try:
                result = action()
            except Unavailable as trouble:
                self.failed(trouble)
                if self.overdue:
                    raise Unavailable(
                        f"{trouble}, and {duration(outage_seconds())} of waiting did not mend it",
                        step="Once it is mended, run the script again: unfinished trials go on from their checkpoints.",
                    ) from None
                time.sleep(interval)
            else:
                self.succeeded()
                return result

    async def outlast(self, action: Callable[[], Awaitable[T]]) -> T:
        """As `sit_out`, for a worker's task: it has no deadline, and ends by being cancelled."""
        import asyncio  # slow to import, and a trial has no use for it

        while True:
            try:
                result = await action()
            except Unavailable as trouble:
                self.failed(trouble)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self.succeeded()
                return result
