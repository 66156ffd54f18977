"""The latest transitions in a ring buffer, and the pure functions that add to it and draw from it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.networks.memory import StepWindow
from traxel.rl.quick_random import quick_bits
from traxel.rl.replay.priorities import Priorities
from traxel.rl.replay.transitions import START, Transitions, lay_out, take
from traxel.rl.types import Rollout, select_rows

Indices = Int[Array, " batch"]
_N_TRIES = 4


class ReplayState(NamedTuple):
    """The state of a replay buffer.

    Attributes:
      transitions: [capacity, ...]. It holds no observations if they are kept in the host's memory.
      next_offset: How many rows later each one's successor is, or 0 if it has none.
      cursor: The index that is written next.
      n_laps: How often the cursor has gone round.
      size: How many rows before the cursor are in use.
      tails: As in `Layout`.
      own: The state of a user's `Replay`.
    """

    transitions: Transitions
    next_offset: Tree
    cursor: Tree
    n_laps: Tree
    size: Tree
    tails: Tree
    priorities: Priorities | None
    own: Tree = ()

    @property
    def split_fields(self) -> tuple[str, ...]:
        return ("transitions",)

    @property
    def is_learned_from(self) -> bool:
        return True


class NStepTransitions(NamedTuple):
    """The first fields of a `Batch`."""

    observation: Tree
    action: Array
    reward: Float[Array, " batch"]
    discount: Float[Array, " batch"]
    next_observation: Tree
    is_whole: Bool[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class Ring:
    """A transition is addressed by the index of the row with the observation that it led to.

    Attributes:
      capacity: In rows.
      history_length: How many observations make a window.
      read_from_host: If the observations are on the host, a traceable function from indices to them.
      keeps_positions: Whether windows are `StepWindow`s.
    """

    capacity: int
    history_length: int
    read_from_host: Callable[[Array], Tree] | None = None
    keeps_positions: bool = False

    def add(self, replay: ReplayState, rollout: Rollout) -> tuple[ReplayState, Indices, Tree]:
        """Also returns indices and observations, for a caller that keeps those. Some indices are beyond the end."""
        transitions, offsets, n_rows, tails = lay_out(rollout, replay.tails, jnp, self._positions(replay, rollout))
        nowhere = jnp.iinfo(jnp.int32).max
        indices = jnp.where(offsets < 0, nowhere, (replay.cursor + offsets) % self.capacity)
        stored = transitions._replace(observation=()) if self.read_from_host else transitions
        is_step = transitions.is_step
        before = jnp.where(is_step, (indices - transitions.previous_offset) % self.capacity, nowhere)
        n_laps, cursor = jnp.divmod(replay.cursor + n_rows, self.capacity)
        replay = ReplayState(
            jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), replay.transitions, stored),
            replay.next_offset.at[indices].set(0, mode="drop").at[before].set(transitions.previous_offset, mode="drop"),
            cursor,
            replay.n_laps + n_laps,
            jnp.minimum(replay.size + n_rows, self.capacity),
            tails,
            replay.priorities and replay.priorities.updated(indices, is_step * replay.priorities.largest),
            replay.own,
        )
        return replay, indices, transitions.observation

    def keep_latest(self, replay: ReplayState, size: Array) -> ReplayState:
        """Clears all older rows."""
        indices = jnp.arange(self.capacity)
        is_kept = self.indices_at(replay, indices) < size
        rows = replay.transitions, replay.next_offset
        transitions, next_offset = select_rows(is_kept, rows, jax.tree.map(jnp.zeros_like, rows))
        dropped = jnp.where(is_kept, jnp.iinfo(jnp.int32).max, indices)
        priorities = replay.priorities and replay.priorities.updated(dropped, jnp.zeros(self.capacity))
        return replay._replace(transitions=transitions, next_offset=next_offset, size=size, priorities=priorities)

    def draw_uniformly(self, replay: ReplayState, key: PRNGKeyArray, n: int) -> Indices:
        """An episode's first row is no transition, so each draw has a few tries."""
        shares = quick_bits(key, _N_TRIES * n).reshape(_N_TRIES, n)
        tries = self.indices_at(replay, (shares % jnp.maximum(replay.size, 1).astype(jnp.uint32)).astype(jnp.int32))
        is_step, indices = replay.transitions.previous_offset[tries] > 0, tries[0]
        for index in range(1, _N_TRIES):
            indices = jnp.where(is_step[index], tries[index], indices)
        return indices

    def n_step_transitions(
        self, replay: ReplayState, indices: Indices, gamma: float, n_steps: int = 1
    ) -> NStepTransitions:
        transitions, end = replay.transitions, indices
        reward, discount = transitions.reward[indices], jnp.full(len(indices), gamma, jnp.float32)
        for _ in range(n_steps - 1):
            next_offset = replay.next_offset[end]
            end = (end + next_offset) % self.capacity
            reward += jnp.where(next_offset > 0, discount * transitions.reward[end], 0)
            discount *= jnp.where(next_offset > 0, gamma, 1)
        observation, is_whole = self.before(replay, indices)
        discount = jnp.where(transitions.terminated[end], 0, discount)
        return NStepTransitions(
            observation, transitions.action[indices], reward, discount, self.windows(replay, end)[0], is_whole
        )

    def before(self, replay: ReplayState, indices: Indices) -> tuple[Tree, Bool[Array, " batch"]]:
        """Returns the windows in which these transitions' actions were chosen, and which are whole."""
        previous, is_there = self._step_back(replay, indices)
        windows, is_whole = self.windows(replay, previous)
        return windows, is_whole & is_there & (replay.transitions.previous_offset[indices] > 0)

    def windows(self, replay: ReplayState, indices: Indices) -> tuple[Tree, Bool[Array, " batch"]]:
        """Returns the windows that end in these rows, just as `ObservationHistory` made them, and which are whole."""
        chain, is_whole = [indices], jnp.ones(len(indices), bool)
        for _ in range(self.history_length - 1):
            previous, is_there = self._step_back(replay, chain[0])
            chain, is_whole = [previous, *chain], is_whole & is_there
        rows = indices if self.history_length == 1 else jnp.stack(chain, axis=1)
        transitions, observations = replay.transitions, self.observations_at(replay, rows)
        if self.keeps_positions:
            return StepWindow(observations, transitions.action[rows], transitions.position[indices]), is_whole
        return observations, is_whole

    def observations_at(self, replay: ReplayState, indices: Array) -> Tree:
        return self.read_from_host(indices) if self.read_from_host else take(replay.transitions.observation, indices)

    def previous(self, replay: ReplayState, indices: Indices) -> Indices:
        return self._step_back(replay, indices)[0]

    def following(self, replay: ReplayState, indices: Indices) -> Indices:
        """An episode's latest row is its own successor."""
        following: Indices = (indices + replay.next_offset[indices]) % self.capacity
        return following

    def indices_at(self, replay: ReplayState, ages: Array) -> Array:
        """The newest row has age 0. The same function turns indices into ages."""
        return (replay.cursor - 1 - ages) % self.capacity

    def _positions(self, replay: ReplayState, rollout: Rollout) -> Tree:
        if not self.keeps_positions:
            return ()
        latest = replay.transitions.position[(replay.cursor - replay.tails) % self.capacity]
        first = jnp.where(replay.tails > 0, latest, 0)
        return jax.lax.scan(
            lambda at, done: (jnp.where(done, 0, at + 1), at), first, rollout.terminated | rollout.truncated
        )[1]

    def _step_back(self, replay: ReplayState, indices: Indices) -> tuple[Indices, Bool[Array, " batch"]]:
        """An episode's first row is its own predecessor."""
        previous_offset = replay.transitions.previous_offset[indices]
        is_there = (previous_offset >= START) & (self.indices_at(replay, indices) + previous_offset < replay.size)
        return jnp.where(is_there, (indices - previous_offset) % self.capacity, indices), is_there
