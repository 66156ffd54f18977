"""Brings back the saved state of a user's `Replay`, whose rows may have moved since."""

import logging
from typing import Any, NamedTuple

import jax
import numpy as np

from traxel.models.model import Tree
from traxel.trainer.named_arrays import NamedArrays, from_named, mismatches, to_named

logger = logging.getLogger(__name__)


class Move(NamedTuple):
    """The rows that are left were at `old_indices` of a buffer of `old_capacity`, and are at `indices` now."""

    old_capacity: int
    old_indices: Any = np.zeros(0, int)
    indices: Any = np.zeros(0, int)


def restored(initial: Tree, saved: NamedArrays, capacity: int, move: Move | None) -> Tree:
    """Both hold the state under "own". With no `move`, every row is where it was. A new row keeps its initial entry."""
    if not jax.tree.leaves(initial):
        return initial
    saved = {name: array for name, array in saved.items() if name.partition("/")[0] == "own"}
    for name, array in to_named(initial).items() if move else ():
        assert move
        if name in saved and array.shape[:1] == (capacity,) and saved[name].shape == (move[0], *array.shape[1:]):
            array[move.indices] = saved[name][move.old_indices]
            saved[name] = array
    if saved and (problems := mismatches(initial, saved)):
        logger.warning("A part of the replay's state has another form now, and starts afresh (%s).", problems[0])
    return from_named(initial, saved)
