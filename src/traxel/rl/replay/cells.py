"""Experience as a row of cells, which hold each observation once.

Replays, datasets and records of play all have this form. An episode of n steps takes n + 1 cells, and the cells of
several environments may lie between one another.
"""

from typing import Any, NamedTuple

import jax

from traxel.models.model import Tree
from traxel.rl.types import Rollout, in_a_row

START = 0
"""As `back`: an episode's first observation."""
UNKNOWN = -1
"""As `back`: the first that is known of an episode that began earlier."""


class Cells(NamedTuple):
    """An observation and the step that led to it, each [cell, ...].

    `back` says how many cells earlier the step's own observation is. With `START` or `UNKNOWN` there was no step.
    `position` counts the steps so far in the episode. Only a replay whose reader needs it keeps it.
    """

    observation: Tree
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    back: Any
    position: Any = ()


class Layout(NamedTuple):
    """Where a rollout goes, when it is added to the end of a row.

    Attributes:
      cells: Two for each step, in no useful order.
      offsets: Each one's place from the row's end, or -1 for one that is there already.
      n_cells: How many are new.
      tails: How far from the new end each environment's latest cell is, or 0 if its episode is over.
        `lay_out` also takes `UNKNOWN`, for an episode that goes on though its latest cell is lost.
    """

    cells: Cells
    offsets: Any
    n_cells: Any
    tails: Any


def lay_out(rollout: Rollout, tails: Any, xp: Any, positions: Any = ()) -> Layout:
    """`xp` is `numpy` or `jax.numpy`. `positions` are those of the rollout's observations, if they are kept."""
    done = rollout.terminated | rollout.truncated
    is_first = xp.concatenate([tails[None] <= 0, done[:-1]])
    own = xp.cumsum(1 + is_first.astype("int32"), dtype="int32").reshape(done.shape) - 1
    before = xp.where(is_first, own - 1, xp.concatenate([-tails[None], own[:-1]]))
    steps = Cells(
        rollout.next_observation, rollout.action, rollout.reward, rollout.terminated, rollout.truncated, own - before
    )
    opening = xp.concatenate([xp.minimum(tails[None], START), xp.zeros_like(own[1:])])
    starts = Cells(rollout.observation, *map(xp.zeros_like, steps[1:-1]))._replace(back=opening, position=positions)
    steps = steps._replace(position=jax.tree.map(lambda before: before + 1, positions))
    n_cells = own[-1, -1] + 1
    return Layout(
        jax.tree.map(lambda *parts: xp.concatenate(parts), in_a_row(starts), in_a_row(steps)),
        xp.concatenate([xp.where(is_first, before, -1).ravel(), own.ravel()]),
        n_cells,
        xp.where(done[-1], 0, n_cells - own[-1]),
    )


def take(cells: Tree, rows: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[rows], cells)
