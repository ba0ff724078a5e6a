"""What `setup` or a script that ran again has made in a fork server, and that a fork alone would get wrong."""

import contextlib
import gc
import io
import random
from typing import IO, Any

import numpy

from tunequeue.shipping import generators, script
from tunequeue.shipping.module_state import Locals

_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)


class Inherited:
    def __init__(self) -> None:
        self.files: list[IO[Any]] = []  # which each trial must flush
        self._unseeded: list[object] = []

    def survey(self) -> None:
        """Before the fork server freezes its new objects, after which the collector no longer lists them."""
        objects = gc.get_objects()
        self.files = [obj for obj in objects if type(obj) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)]
        for file in self.files:
            with contextlib.suppress(Exception):  # else each trial would write what is buffered once more
                file.flush()
        if found := [obj for obj in objects if type(obj) in _GENERATORS]:
            unseeded = Locals.of_this_process(script.top_level()).unseeded
            self._unseeded = [generator for generator in found if generator in unseeded]

    def renew(self) -> None:
        for generator in self._unseeded:
            generators.reseed(generator)
