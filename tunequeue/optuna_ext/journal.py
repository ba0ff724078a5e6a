"""Reading and writing one study's journal, in one round trip and exactly once."""

import contextlib
import hashlib
import math
import threading
import time
from collections.abc import Iterator

from tunequeue.errors import Preempted, Unavailable
from tunequeue.optuna_ext import entries
from tunequeue.optuna_ext.replay import ReplayedStudy
from tunequeue.store import ops, studies
from tunequeue.store.client import Refused, Store, log
from tunequeue.store.studies import Fence, Write

_PAGE = 10_000


class Journal:
    def __init__(self, store: Store, study_id: int) -> None:
        self.store = store
        self.study_id = study_id
        self.lock = threading.RLock()
        self.offline = False  # the last exchange was put off
        self._fence: Fence | None = None
        self._unsent: list[Write] = []
        self._sent: list[Write] = []  # under a fence: to send again should Redis lose them
        self._deferring = False
        self._next_try = 0.0
        self._answered, self._fresh_from = -math.inf, math.inf
        self._rewind()

    def _rewind(self) -> None:
        self.replayed = ReplayedStudy(self.study_id)
        self._read, self._last = 0, b""

    @property
    def mark(self) -> tuple[int, str]:
        """How far this reader has got, in a form that shows whether the journal still reaches there."""
        return self._read, hashlib.sha1(self._last, usedforsecurity=False).hexdigest()

    def set_fence(self, fence: Fence | None) -> None:
        self._fence, self._unsent, self._sent = fence, [], []

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Within this, an outage does not block: writes are kept for later, and reads see the past."""
        with self.lock:
            before, self._deferring = self._deferring, True
            try:
                yield
            finally:
                self._deferring = before

    @contextlib.contextmanager
    def reading_once(self, fresh_seconds: float = 0) -> Iterator[None]:
        """Within this, only the first read asks Redis, and none if it has answered in the last `fresh_seconds`."""
        with self.lock:
            before, self._fresh_from = self._fresh_from, time.monotonic() - fresh_seconds
            try:
                yield
            finally:
                self._fresh_from = before

    def write(self, entry: bytes, **note: object) -> int:
        """Returns the number of the trial that the entry creates, if it creates one."""
        with self.lock:
            self._unsent.append(Write(entry, {name: value for name, value in note.items() if value is not None}))
            return self._exchange(entry)

    def sync(self) -> ReplayedStudy:
        with self.lock:
            if self._unsent or self._answered < self._fresh_from:
                self._exchange()
            return self.replayed

    def flush(self) -> None:
        """Send the writes that were put off."""
        if self._unsent:
            self.sync()

    def _exchange(self, own: bytes = b"") -> int:
        began = time.monotonic()
        if self._deferring and began < self._next_try:
            return -1
        try:
            number = self._catch_up(self.store.no_retry() if self._deferring else self.store, own)
        except Unavailable:
            if not self._deferring:
                self._unsent.clear()
                raise
            # A try that hangs until its timeout must not take up most of the training's time.
            now = time.monotonic()
            self.offline, self._next_try = True, now + 1 + 5 * (now - began)
            return -1
        self.offline, self._next_try, self._answered = False, 0, time.monotonic()
        return number

    def _catch_up(self, store: Store, own: bytes) -> int:
        """Send the unsent writes and read to the journal's end. Returns the number of the trial that `own` creates.

        A write counts as sent only once it has been read back, as only then would its loss be noticed.
        """
        number, rejected = -1, ""
        while True:
            try:
                tail = studies.exchange(store, self.study_id, self.mark, self._unsent, self._fence)
            except Refused as refusal:
                self._handle(refusal)
                continue
            rejected = rejected or tail.rejected
            taken, self._unsent = [] if rejected else self._unsent, []
            for write in taken:
                if "curve" in write.note:  # it lies beside the journal, and is not read back
                    self._keep(write)
                else:
                    self._unsent.append(write)
            for entry in self._fetch(store, tail.key, tail.length) if tail.key else tail.entries:
                if self._unsent and entry == self._unsent[0].entry:
                    self._keep(self._unsent.pop(0))
                if entry == own:
                    number = len(self.replayed)
                self.replayed.apply(entries.decode(entry))
                self._read, self._last = self._read + 1, entry
            if self._read >= tail.length and not self._unsent:
                if rejected:
                    raise Refused(rejected)
                return number

    def _keep(self, write: Write) -> None:
        if self._fence:
            self._sent.append(write)

    def _fetch(self, store: Store, key: str, length: int) -> list[bytes]:
        """From our last entry on, which shows whether the journal has lost its tail since the script looked."""
        first, last = max(self._read - 1, 0), min(self._read + _PAGE, length) - 1
        page = studies.fetch_entries(store, key, first, last)
        if not self._read:
            return page
        return page[1:] if page[:1] == [self._last] else []

    def _handle(self, refusal: Refused) -> None:
        if refusal.why == "rewound":
            log.warning("tunequeue: Redis has lost its latest writes to this study. That work is done again.")
            self._rewind()
            self._unsent, self._sent = self._sent + self._unsent, []
            return
        self._unsent.clear()
        if refusal.why == "fenced":
            raise Preempted(ops.FENCED) from None
        raise KeyError(f"There is no study with id {self.study_id}. It may have been deleted.") from None
