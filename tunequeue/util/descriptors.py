"""File descriptors whose numbers are unusually high or low."""

import os
import select
from collections.abc import Iterable


def readable(descriptors: Iterable[int], seconds: float | None) -> set[int]:
    """Wait until some of them have data or have reached their end, and return those. None waits without limit.

    `select.select` would refuse descriptors from 1,024 on.
    """
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(None if seconds is None else 1000 * max(seconds, 0))}


def fill_standard() -> None:
    """Open the null device in place of a closed standard stream, or the next socket would be taken for that stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
