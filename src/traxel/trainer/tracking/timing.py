"""Tells the time spent compiling from the time spent working."""

import threading
import time
from typing import Any

import jax

_COMPILING = "/jax/core/compile/"


class _Compiling(threading.local):
    """JAX reports a span as it ends, so one that encloses others comes after them and takes their place."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._spans: list[tuple[float, float]] = []  # The start of each, and the seconds before it.

    def note(self, event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith(_COMPILING):
            while self._spans and self._spans[-1][0] >= start_time:
                self.seconds = self._spans.pop()[1]
            self._spans.append((start_time, self.seconds))
            self.seconds += end_time - start_time


_compiling = _Compiling()
jax.monitoring.register_event_time_span_listener(_compiling.note)


def compiling_seconds() -> float:
    """Returns how long this thread has traced, lowered and compiled, or read the compilation cache."""
    return _compiling.seconds


def working_seconds() -> float:
    """A clock that stands still while this thread compiles."""
    return time.perf_counter() - _compiling.seconds


class CompileMeter:
    """Counts one trainer's share of `compiling_seconds`: from its making on, but for while it is paused."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._since: float | None = compiling_seconds()

    def pause(self) -> None:
        self._seconds, self._since = self.take(), None

    def resume(self) -> None:
        self._seconds, self._since = self.take(), compiling_seconds()

    def take(self) -> float:
        """Returns what is new since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        if self._since is not None:
            seconds, self._since = seconds + compiling_seconds() - self._since, compiling_seconds()
        return seconds
