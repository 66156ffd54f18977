"""Gathers a config's mistakes, so that one start shows them all."""

import contextlib
from collections.abc import Iterator

from traxel import trax_names
from traxel.errors import UsageError

MAX_PROBLEMS = 100


class Problems:
    """The mistakes that have been found in a config."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, place: str, message: object) -> None:
        self._lines.append(f"{place}: {message}".removeprefix(": "))
        if len(self._lines) == MAX_PROBLEMS:
            self.raise_any()

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Takes down what the block refuses."""
        try:
            yield
        except ValueError as error:
            self.add(place, error)

    def raise_any(self) -> None:
        if not self._lines:
            return
        page = f" See {trax_names.PAGE}." if any(map(trax_names.is_statement, self._lines)) else ""
        if len(self._lines) == 1:
            raise UsageError(self._lines[0] + page) from None
        count = f"{len(self._lines)}{' or more' * (len(self._lines) == MAX_PROBLEMS)}"
        raise UsageError("\n  ".join([f"The config has {count} problems.{page}", *self._lines])) from None
