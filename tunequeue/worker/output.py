"""Sending trials' output to their logs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from tunequeue.model import Attempt
from tunequeue.store import logs

_FLOOD_SECONDS = 5  # between the pieces of a trial that prints more than its log can keep

Call = Callable[..., Awaitable[None]]  # runs an operation of the store, however long Redis is away


class Output:
    """What one attempt has printed and not yet sent."""

    def __init__(self, study_id: int, attempt: Attempt) -> None:
        self.study_id, self.attempt = study_id, attempt
        self.buffer = logs.OutputBuffer()  # its process's, once it has one
        self.in_order = asyncio.Lock()
        self._taken_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        is_flood = self.buffer.overflows and time.monotonic() - self._taken_at < _FLOOD_SECONDS
        return not (is_flood or self.in_order.locked())

    def take(self) -> logs.Piece | None:
        self._taken_at = time.monotonic()
        return None if self.attempt.number is None else self.buffer.take()

    async def send_rest(self, call: Call) -> None:
        async with self.in_order:
            if piece := self.take():
                await call(logs.append, [(self.study_id, self.attempt, piece)])


async def send(call: Call, outputs: Sequence[Output]) -> None:
    """Send the pieces that are due, in one call."""
    taken = [(output, piece) for output in outputs if output.is_due and (piece := output.take())]
    if not taken:
        return
    for output, _ in taken:
        await output.in_order.acquire()  # it is free, so nothing else runs meanwhile
    try:
        await call(logs.append, [(output.study_id, output.attempt, piece) for output, piece in taken])
    finally:
        for output, _ in taken:
            output.in_order.release()
