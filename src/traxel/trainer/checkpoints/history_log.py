"""Moves the older points of a long run's curves out of `model.pkl`, so that no save writes them again."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.tracking.history import History

NAME = "history"
MOST_POINTS_IN_A_RECORD = 1 << 13


class HistoryLog:
    """A `Log` whose rows are points: the index of a curve among `logged_curves`, a step and a value."""

    def __init__(self, history: History, checkpoint: Checkpoint | None) -> None:
        self._history = history
        self._curves: list[list[str]] = list(checkpoint.logged_curves) if checkpoint else []
        self._pieces: list[NamedArrays] = list(checkpoint.reading.logged_points) if checkpoint else []
        saved = checkpoint.logs.get(NAME, []) if checkpoint else []
        # What is left after a loss goes on under new numbers, since a log's rows never change.
        has_gaps = any(segment.get("is_lost") for segment in saved)
        self._first_row = (saved[-1]["end"] if has_gaps else saved[0]["start"]) if saved else 0
        self._n_logged: collections.Counter[tuple[str, ...]] = collections.Counter()
        for piece in self._pieces:
            self._count(piece)

    def add_to(self, checkpoint: Checkpoint) -> Checkpoint:
        """Gives it the recent points. Each curve's latest is among them."""
        recent = self._history.to_dict(self._n_logged)
        curves = {(mode, tag): curve for mode in recent for tag, curve in recent[mode].items()}
        if sum(len(curve["steps"]) - 1 for curve in curves.values()) > MOST_POINTS_IN_A_RECORD:
            self._curves += [list(name) for name in curves if list(name) not in self._curves]
            indices = [self._curves.index(list(name)) for name in curves]
            piece = {part: np.concatenate([c[part][:-1] for c in curves.values()]) for part in ("steps", "values")}
            piece["curves"] = np.repeat(np.array(indices, np.int32), [len(c["steps"]) - 1 for c in curves.values()])
            self._pieces.append(piece)
            self._count(piece)
            recent = self._history.to_dict(self._n_logged)
        return checkpoint.replace(history=recent, logged_curves=list(self._curves))

    def span(self) -> range:
        return range(self._first_row, self._first_row + sum(len(piece["steps"]) for piece in self._pieces))

    def read(self, start: int) -> Iterator[NamedArrays]:
        row = self._first_row
        for piece in self._pieces:
            if row >= start:
                yield piece
            row += len(piece["steps"])

    def _count(self, piece: NamedArrays) -> None:
        for index, count in enumerate(np.bincount(piece["curves"])):
            self._n_logged[tuple(self._curves[index])] += int(count)


def whole_history(checkpoint: Checkpoint, pieces: Sequence[NamedArrays]) -> dict[str, Any]:
    """Returns the record's curves with the logged points in front."""
    history = {mode: dict(curves) for mode, curves in checkpoint.history.items()}
    for index, (mode, tag) in enumerate(checkpoint.logged_curves):
        masks = [piece["curves"] == index for piece in pieces]
        history[mode][tag] = {
            part: np.concatenate([*(piece[part][mask] for piece, mask in zip(pieces, masks, strict=True)), recent])
            for part, recent in history[mode][tag].items()
        }
    return history
