"""Closes the gaps that lost segments leave in a saved replay buffer."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from traxel.rl.replay.transitions import UNKNOWN, Transitions, take


class RowsLeft:
    """Which rows of a saved span could be read, and where each lies once they have moved together.

    Attributes:
      count: How many there are so far.
    """

    def __init__(self, span: range) -> None:
        self._span, self.count = span, 0
        # Each unbroken range, and how many rows were lost before it. The first is empty, so that every row has one.
        self._starts, self._ends, self._n_lost = [span.start], [span.start], [0]

    def close_up(self, pieces: Iterable[tuple[int, Transitions]]) -> Iterator[Transitions]:
        """Takes pieces in order, each with its first row. A row whose predecessor is lost becomes `UNKNOWN`."""
        for start, piece in pieces:
            first, end = max(start, self._ends[-1]), start + piece.n_rows
            if first >= end:
                continue
            if first > self._ends[-1]:
                self._starts.append(first)
                self._ends.append(first)
                self._n_lost.append(first - self._span.start - self.count)
            self._ends[-1], self.count = end, self.count + end - first
            piece, rows = take(piece, slice(first - start, None)), np.arange(first, end)
            yield piece._replace(previous_offset=self._distances(rows, rows - self._n_lost[-1], piece.previous_offset))

    def moved_tails(self, tails: Any) -> Any:
        """Takes and returns tails as in `Layout`."""
        return self._distances(self._span.stop, self._span.start + self.count, tails)

    def saved_rows(self) -> Any:
        return np.concatenate([np.arange(*bounds) for bounds in zip(self._starts, self._ends, strict=True)])

    def _distances(self, rows: Any, new_rows: Any, previous_offset: Any) -> Any:
        earlier = rows - previous_offset.astype(np.int64)
        index = np.searchsorted(self._starts, earlier, side="right") - 1
        moved = np.where(
            earlier < np.take(self._ends, index), new_rows - earlier + np.take(self._n_lost, index), UNKNOWN
        )
        # What had left the ring before the save stays out of reach.
        return np.where((previous_offset > 0) & (earlier >= self._span.start), moved, previous_offset).astype(np.int32)
