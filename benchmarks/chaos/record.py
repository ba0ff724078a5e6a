"""The record that trials keep for themselves. They all append to one file, so its order is the order in time."""

import json
import os
from pathlib import Path


def note(path: Path, event: str, **facts: object) -> None:
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(file, json.dumps({"event": event, **facts}).encode() + b"\n")
    finally:
        os.close(file)


class Reader:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._offset = path, 0
        self._events: list[dict] = []

    def events(self) -> list[dict]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        self._events += map(json.loads, lines)
        return self._events
