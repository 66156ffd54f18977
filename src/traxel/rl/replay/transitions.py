"""Experience as rows of transitions, which hold each observation once.

Replay buffers, datasets and records of play all have this form. An episode of n steps takes n + 1 rows, since its first
observation has one to itself. The rows of several environments may lie between one another.
"""

from typing import Any, NamedTuple

import jax

from traxel.models.model import Tree
from traxel.rl.types import Rollout, in_a_row

START = 0
"""As `previous_offset`: an episode's first observation."""
UNKNOWN = -1
"""As `previous_offset`: the first that is known of an episode that began earlier."""


class Transitions(NamedTuple):
    """An observation and the step that led to it, each [row, ...].

    Attributes:
      previous_offset: How many rows earlier the step's own observation is; `START` or `UNKNOWN` if there was no step.
      position: The steps so far in the episode. Only a replay buffer whose reader needs it keeps it.
    """

    observation: Tree
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    previous_offset: Any
    position: Any = ()

    @property
    def n_rows(self) -> int:
        return len(self.previous_offset)

    @property
    def is_step(self) -> Any:
        return self.previous_offset > 0


class StoredTransitions(NamedTuple):
    """The same fields in the same order, by the names that segments and a dataset's checksums have for good."""

    observation: Tree
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    back: Any
    position: Any = ()


class Layout(NamedTuple):
    """Where a rollout goes, when it is added to the end of some rows.

    Attributes:
      transitions: Two for each step, in no useful order.
      offsets: Each one's place from their end, or -1 for one that is there already.
      n_rows: How many are new.
      tails: How far from the new end each environment's latest row is, or 0 if its episode is over.
        `lay_out` also takes `UNKNOWN`, for an episode that goes on though its latest row is lost.
    """

    transitions: Transitions
    offsets: Any
    n_rows: Any
    tails: Any


def lay_out(rollout: Rollout, tails: Any, xp: Any, positions: Any = ()) -> Layout:
    """`xp` is `numpy` or `jax.numpy`. `positions` are those of the rollout's observations, if they are kept."""
    done = rollout.terminated | rollout.truncated
    is_first = xp.concatenate([tails[None] <= 0, done[:-1]])
    own = xp.cumsum(1 + is_first.astype("int32"), dtype="int32").reshape(done.shape) - 1
    before = xp.where(is_first, own - 1, xp.concatenate([-tails[None], own[:-1]]))
    steps = Transitions(
        rollout.next_observation, rollout.action, rollout.reward, rollout.terminated, rollout.truncated, own - before
    )
    opening = xp.concatenate([xp.minimum(tails[None], START), xp.zeros_like(own[1:])])
    starts = Transitions(rollout.observation, *jax.tree.map(xp.zeros_like, steps[1:-1]))
    starts = starts._replace(previous_offset=opening, position=positions)
    steps = steps._replace(position=jax.tree.map(lambda before: before + 1, positions))
    n_rows = own[-1, -1] + 1
    return Layout(
        jax.tree.map(lambda *parts: xp.concatenate(parts), in_a_row(starts), in_a_row(steps)),
        xp.concatenate([xp.where(is_first, before, -1).ravel(), own.ravel()]),
        n_rows,
        xp.where(done[-1], 0, n_rows - own[-1]),
    )


def take(tree: Tree, rows: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)
