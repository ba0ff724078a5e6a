"""Waiting for file descriptors of any number. `select.select` refuses those from 1,024 on."""

import select
from collections.abc import Iterable


def readable(descriptors: Iterable[int], seconds: float | None) -> set[int]:
    """Wait until some of them have data or have reached their end, and return those. None waits without limit."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(None if seconds is None else 1000 * max(seconds, 0))}
