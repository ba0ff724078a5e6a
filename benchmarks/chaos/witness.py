"""Follows the study's journal as any client might, and remembers every entry that Redis has shown it."""

import json

import redis

from tunequeue.optuna_ext.entries import Op

_JOURNAL = "tunequeue:study:1:journal"  # the only study of a new Redis


def is_result(entry: dict) -> bool:
    return entry["op_code"] == Op.STATE and "datetime_complete" in entry


def read_journal(client: redis.Redis, start: int = 0) -> list[dict]:
    return [json.loads(entry) for entry in client.lrange(_JOURNAL, start, -1)]


class Witness:
    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self.entries: list[dict] = []
        self.created = 0
        self.finished: set[int] = set()

    def look(self) -> None:
        for entry in read_journal(self._client, len(self.entries)):
            self.entries.append(entry)
            self.created += entry["op_code"] == Op.CREATE_TRIAL
            if is_result(entry):
                self.finished.add(entry["trial_id"])
