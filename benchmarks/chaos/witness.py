"""Follows the study's journal as any client might, and remembers every entry that Redis has shown it."""

import json

import redis

from tunequeue.optuna_ext.entries import Op

JOURNAL = "tunequeue:study:1:journal"  # the only study of a new Redis


def is_result(entry: dict) -> bool:
    return entry["op_code"] == Op.STATE and "datetime_complete" in entry


def read_journal(client: redis.Redis, start: int = 0) -> list[dict]:
    return [json.loads(entry) for entry in client.lrange(JOURNAL, start, -1)]


class Witness:
    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self.entries: list[dict] = []
        self.finished: set[int] = set()
        self._reports: set[tuple[int, int]] = set()

    @property
    def progress(self) -> int:
        return len(self.finished) + len(self._reports)

    def look(self) -> None:
        for entry in read_journal(self._client, len(self.entries)):
            self.entries.append(entry)
            if entry["op_code"] == Op.REPORT:
                self._reports.add((entry["trial_id"], entry["step"]))
            if is_result(entry):
                self.finished.add(entry["trial_id"])
