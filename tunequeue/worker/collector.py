"""Deleting the checkpoints that studies no longer need, in the background, so that no slot waits for it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

from tunequeue.store import checkpoints
from tunequeue.store.client import Store


def _collect(store: Store, study_id: int) -> None:
    with contextlib.suppress(KeyError):  # the study has been deleted
        checkpoints.collect(store, study_id)


class Collector:
    def __init__(self, call: Callable[..., Awaitable[None]]) -> None:
        """`call` runs an operation of the store."""
        self._call = call
        self._studies: set[int] = set()
        self._due = asyncio.Event()

    def add(self, study_id: int) -> None:
        self._studies.add(study_id)
        self._due.set()

    async def serve(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            while self._studies:
                await self._call(_collect, self._studies.pop())

    def finish(self, store: Store, further_studies: Iterable[int]) -> None:
        for study_id in self._studies.union(further_studies):
            _collect(store, study_id)
