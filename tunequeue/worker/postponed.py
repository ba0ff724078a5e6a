"""The writes that a trial has put off, which its worker sends if the trial does not do so in time.

A thread in the trial could not be relied on: compiled code may keep the GIL for minutes, or crash on the values drawn.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from tunequeue.forkserver.protocol import Drawing, Postponed
from tunequeue.model import Attempt, Write
from tunequeue.store import studies
from tunequeue.store.client import Refused

_MARGIN_SECONDS = 0.0001  # a timer may fire early by the clock's resolution


class PostponedWrites:
    def __init__(
        self, call: Callable[..., Awaitable[object]], study_id: int, attempt: Attempt, listen: Callable[[], None]
    ) -> None:
        """`listen` has all that the trial has said so far heard at once."""
        self._call, self._study_id, self._attempt, self._listen = call, study_id, attempt, listen
        self._writes: list[Write] = []
        self._unsent: Postponed | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._sending: list[asyncio.Task[None]] = []

    def hear(self, message: Postponed | Drawing) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if isinstance(message, Drawing):
            return
        self._writes = self._writes[: message.kept] + message.writes
        if self._writes or message.release:
            self._unsent = message
            self._timer = asyncio.get_running_loop().call_at(message.until + _MARGIN_SECONDS, self._on_time)
        else:  # the trial has sent them itself
            self._unsent = None
            self._forget_sending()

    def _on_time(self) -> None:
        timer = self._timer
        self._listen()  # a trial that has spoken before its time was up counts on being heard
        if self._timer is timer:
            self._send()

    def _send(self) -> None:
        if self._unsent:
            self._sending = [task for task in self._sending if not task.done() or task.exception()]
            self._sending.append(asyncio.create_task(self._exchange(self._unsent, self._writes)))
            self._unsent = None

    async def _exchange(self, message: Postponed, writes: list[Write]) -> None:
        assert self._attempt.number is not None
        fence = studies.Fence(self._attempt.id, self._attempt.number)
        with contextlib.suppress(Refused):  # the trial meets the same refusal, and knows what to do
            await self._call(studies.exchange, self._study_id, message.mark, writes, fence, message.release)

    def _forget_sending(self) -> None:
        while self._sending:
            self._sending.pop().cancel()

    async def settle(self) -> None:
        """For when the trial's process has ended, and before its attempt does."""
        self.hear(Drawing())
        self._send()
        await asyncio.gather(*self._sending)
