"""Gathers rollouts into episodes, to be written as a dataset."""

import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from traxel.models.model import Tree
from traxel.rl.networks.distributions import Distribution
from traxel.rl.replay.transitions import StoredTransitions, Transitions, lay_out, take
from traxel.rl.types import Rollout, in_a_row
from traxel.trainer.named_arrays import NamedArrays, to_named


class Played:
    """The transitions of all that was played, with actions as the environment got them. As a `Log`, it hands them over.

    Attributes:
      pieces: Those that have not been handed over.
      n_rows: All so far.
      tails: As in `Layout`.
    """

    def __init__(self, distribution: Distribution, n_envs: int) -> None:
        self._to_action = jax.jit(distribution.to_action)
        self.pieces: list[Transitions] = []
        self.n_rows, self.tails = 0, np.zeros(n_envs, np.int32)

    def add(self, rollout: Rollout, n_steps_each: int) -> None:
        """Takes whole rounds of `n_steps_each`, so that converting their actions compiles once."""
        rounds = np.split(rollout.action, len(rollout.action) // n_steps_each)
        actions = _joined([self._to_action(in_a_row(samples)) for samples in rounds])
        actions = jax.tree.map(lambda leaf: leaf.reshape(*rollout.reward.shape, *leaf.shape[1:]), actions)
        rollout = rollout._replace(action=actions)
        transitions, offsets, n_rows, self.tails = lay_out(rollout, self.tails, np)
        self.pieces.append(take(transitions, np.argsort(offsets)[-n_rows:]))
        self.n_rows += int(n_rows)

    def span(self) -> range:
        return range(self.n_rows)

    def read(self, start: int) -> Iterator[NamedArrays]:
        """Yields nothing if the rows at `start` have been handed over."""
        if self.first_held_row <= start < self.n_rows:
            transitions, self.pieces = take(_joined(self.pieces), slice(start - self.first_held_row, None)), []
            yield to_named(StoredTransitions(*transitions))

    @property
    def first_held_row(self) -> int:
        return self.n_rows - sum(piece.n_rows for piece in self.pieces)


def numbered(pieces: Iterable[Transitions], start: int = 0) -> Iterator[tuple[int, Transitions]]:
    """Gives each piece its first row."""
    for piece in pieces:
        yield start, piece
        start += piece.n_rows


def episodes_in(pieces: Iterable[Transitions]) -> Iterator[Transitions]:
    """Yields each episode as it ends, and at last those that were cut off."""
    return episodes_among(numbered(pieces))


def episodes_among(pieces: Iterable[tuple[int, Transitions]]) -> Iterator[Transitions]:
    """As `episodes_in`, for pieces with their first rows. An episode is cut where rows are missing between them."""
    under_way: dict[int, list[tuple[Transitions, list[int]]]] = {}  # By the position of its latest row.
    for start, piece in pieces:
        is_done = piece.terminated | piece.truncated
        # An episode's rows that lie together are taken at once.
        firsts = np.flatnonzero((piece.previous_offset != 1) | np.append(True, is_done)[:-1])
        for first, end in itertools.pairwise([*firsts.tolist(), piece.n_rows]):
            previous_offset = int(piece.previous_offset[first])
            parts = under_way.pop(start + first - previous_offset, []) if previous_offset > 0 else []
            if not parts or parts[-1][0] is not piece:
                parts.append((piece, []))
            parts[-1][1].extend(range(first, end))
            if is_done[end - 1]:
                yield _gathered(parts)
            else:
                under_way[start + end - 1] = parts
    for parts in under_way.values():
        yield _gathered(parts)


def _gathered(parts: list[tuple[Transitions, list[int]]]) -> Transitions:
    taken = [take(piece, np.array(rows)) for piece, rows in parts]
    return taken[0] if len(taken) == 1 else _joined(taken)


def _joined(pieces: list[Tree]) -> Tree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
