"""The latest cells in a ring, and the pure functions that add to it and draw from it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.networks.memory import StepWindow
from traxel.rl.quick_random import quick_bits
from traxel.rl.replay.cells import START, Cells, lay_out, take
from traxel.rl.replay.priorities import Priorities
from traxel.rl.types import Rollout

Slots = Int[Array, " batch"]
_N_TRIES = 4


class Replay(NamedTuple):
    """The state of a ring.

    Attributes:
      cells: [capacity, ...]. It holds no observations if they are kept in the host's memory.
      ahead: How many cells later each one's successor is, or 0 if it has none.
      cursor: The slot that is written next.
      n_laps: How often the cursor has gone round.
      size: How many cells before the cursor are in use.
      tails: As in `Layout`.
    """

    cells: Cells
    ahead: Tree
    cursor: Tree
    n_laps: Tree
    size: Tree
    tails: Tree
    priorities: Priorities | None

    @property
    def split_fields(self) -> tuple[str, ...]:
        return ("cells",)


class Transitions(NamedTuple):
    """What followed an action for up to n steps, but never beyond its episode's end.

    Attributes:
      observation, next_observation: Windows of history, as the policy takes them.
      reward: The discounted sum on the way.
      discount: What the value of `next_observation` is worth; 0 after a termination.
      is_whole: False for a draw that must be given no weight, since part of it is not in the replay.
    """

    observation: Tree
    action: Array
    reward: Float[Array, " batch"]
    discount: Float[Array, " batch"]
    next_observation: Tree
    is_whole: Bool[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class Ring:
    """A transition is addressed by the slot of the cell that it led to.

    Attributes:
      capacity: In cells.
      history_length: How many observations make a window.
      read_from_host: If the observations are on the host, a traceable function from slots to them.
      keeps_positions: Whether windows are `StepWindow`s.
    """

    capacity: int
    history_length: int
    read_from_host: Callable[[Array], Tree] | None = None
    keeps_positions: bool = False

    def add(self, replay: Replay, rollout: Rollout) -> tuple[Replay, Slots, Tree]:
        """Also returns slots and observations, for a caller that keeps those. Some slots are beyond the end."""
        cells, offsets, n_cells, tails = lay_out(rollout, replay.tails, jnp, self._positions(replay, rollout))
        nowhere = jnp.iinfo(jnp.int32).max
        slots = jnp.where(offsets < 0, nowhere, (replay.cursor + offsets) % self.capacity)
        stored = cells._replace(observation=()) if self.read_from_host else cells
        is_step = cells.back > 0
        before = jnp.where(is_step, (slots - cells.back) % self.capacity, nowhere)
        n_laps, cursor = jnp.divmod(replay.cursor + n_cells, self.capacity)
        replay = Replay(
            jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), replay.cells, stored),
            replay.ahead.at[slots].set(0, mode="drop").at[before].set(cells.back, mode="drop"),
            cursor,
            replay.n_laps + n_laps,
            jnp.minimum(replay.size + n_cells, self.capacity),
            tails,
            replay.priorities and replay.priorities.updated(slots, is_step * replay.priorities.largest),
        )
        return replay, slots, cells.observation

    def draw_uniformly(self, replay: Replay, key: PRNGKeyArray, n: int) -> Slots:
        """An episode's first cell is no transition, so each draw has a few tries."""
        shares = quick_bits(key, _N_TRIES * n).reshape(_N_TRIES, n)
        tries = self.slots_at(replay, (shares % jnp.maximum(replay.size, 1).astype(jnp.uint32)).astype(jnp.int32))
        is_step, slots = replay.cells.back[tries] > 0, tries[0]
        for index in range(1, _N_TRIES):
            slots = jnp.where(is_step[index], tries[index], slots)
        return slots

    def transitions(self, replay: Replay, slots: Slots, gamma: float, n_steps: int = 1) -> Transitions:
        cells, end = replay.cells, slots
        reward, discount = cells.reward[slots], jnp.full(len(slots), gamma, jnp.float32)
        for _ in range(n_steps - 1):
            ahead = replay.ahead[end]
            end = (end + ahead) % self.capacity
            reward += jnp.where(ahead > 0, discount * cells.reward[end], 0)
            discount *= jnp.where(ahead > 0, gamma, 1)
        observation, is_whole = self.before(replay, slots)
        discount = jnp.where(cells.terminated[end], 0, discount)
        return Transitions(observation, cells.action[slots], reward, discount, self.windows(replay, end)[0], is_whole)

    def before(self, replay: Replay, slots: Slots) -> tuple[Tree, Bool[Array, " batch"]]:
        """Returns the windows in which these transitions' actions were chosen, and which are whole."""
        previous, is_there = self._step_back(replay, slots)
        windows, is_whole = self.windows(replay, previous)
        return windows, is_whole & is_there & (replay.cells.back[slots] > 0)

    def windows(self, replay: Replay, slots: Slots) -> tuple[Tree, Bool[Array, " batch"]]:
        """Returns the windows that end in these cells, just as `ObservationHistory` made them, and which are whole."""
        chain, is_whole = [slots], jnp.ones(len(slots), bool)
        for _ in range(self.history_length - 1):
            previous, is_there = self._step_back(replay, chain[0])
            chain, is_whole = [previous, *chain], is_whole & is_there
        rows = slots if self.history_length == 1 else jnp.stack(chain, axis=1)
        cells = replay.cells
        observations = self.read_from_host(rows) if self.read_from_host else take(cells.observation, rows)
        if self.keeps_positions:
            return StepWindow(observations, cells.action[rows], cells.position[slots]), is_whole
        return observations, is_whole

    def previous(self, replay: Replay, slots: Slots) -> Slots:
        return self._step_back(replay, slots)[0]

    def slots_at(self, replay: Replay, ages: Array) -> Array:
        """The newest cell has age 0. The same function turns slots into ages."""
        return (replay.cursor - 1 - ages) % self.capacity

    def _positions(self, replay: Replay, rollout: Rollout) -> Tree:
        if not self.keeps_positions:
            return ()
        first = jnp.where(replay.tails > 0, replay.cells.position[(replay.cursor - replay.tails) % self.capacity], 0)
        return jax.lax.scan(
            lambda at, done: (jnp.where(done, 0, at + 1), at), first, rollout.terminated | rollout.truncated
        )[1]

    def _step_back(self, replay: Replay, slots: Slots) -> tuple[Slots, Bool[Array, " batch"]]:
        """An episode's first cell is its own predecessor."""
        back = replay.cells.back[slots]
        is_there = (back >= START) & (self.slots_at(replay, slots) + back < replay.size)
        return jnp.where(is_there, (slots - back) % self.capacity, slots), is_there
