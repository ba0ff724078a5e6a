"""The record that trials keep for themselves. They all append to one file, so its order is the order in time."""

import json
import os


def note(path, event, **facts):
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(file, json.dumps({"event": event, **facts}).encode() + b"\n")
    finally:
        os.close(file)


class Reader:
    def __init__(self, path):
        path.touch()
        self._path, self._offset = path, 0
        self._events = []
        self.position = 0  # the furthest that a trial has got

    def events(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        for event in map(json.loads, lines):
            self._events.append(event)
            self.position = max(self.position, event["position"])
        return self._events
