"""A policy's memory of its latest observations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from traxel.models.model import Tree
from traxel.rl.batches import batch_dtype
from traxel.rl.spaces import Space, map_space
from traxel.rl.types import Rollout, select_rows


class Memory(NamedTuple):
    """All zeros at an episode's start. `past` holds raw observations, [env, length - 1, ...], oldest first."""

    past: Tree
    has_begun: Bool[Array, " env"]


class StepWindow(NamedTuple):
    """The latest observations, each with the sample that led to it, and how many steps came before the last."""

    observations: Tree
    samples: Array
    position: Int[Array, " batch"]


class ObservationHistory:
    """Turns observations into windows of the latest `length`, [batch, length, ...].

    An episode's first observation also stands for those before it, so a window never leaves the space.
    With a length of 1 there is no memory, and a window is the observation itself, with no extra axis.
    """

    needs_positions = False

    def __init__(self, space: Space, length: int) -> None:
        self._space, self.length = space, length

    def initial_carry(self, n_envs: int) -> Tree:
        if self.length == 1:
            return ()
        past = map_space(lambda leaf: np.zeros((n_envs, self.length - 1, *leaf.shape), batch_dtype(leaf)), self._space)
        return Memory(past, np.zeros(n_envs, bool))  # type: ignore[arg-type]

    def look(self, carry: Tree, observations: Tree) -> tuple[Tree, Tree]:
        """Returns the windows that end in `observations`, and the memory that includes them."""
        if self.length == 1:
            return observations, carry
        latest = jax.tree.map(lambda leaf: leaf[:, None], observations)
        past = select_rows(carry.has_begun, carry.past, latest)
        windows = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), past, latest)
        return windows, Memory(jax.tree.map(lambda leaf: leaf[:, 1:], windows), jnp.ones_like(carry.has_begun))

    def unroll(self, carry: Tree, observations: Tree, resets: Bool[Array, "time env"]) -> tuple[Tree, Tree]:
        """As `look`, along a leading axis of time. Returns the memory after each step."""
        if self.length == 1:
            return observations, ()

        def step(carry: Memory, seen: tuple[Tree, Array]) -> tuple[Memory, tuple[Tree, Memory]]:
            window, carry = self.look(carry._replace(has_begun=carry.has_begun & ~seen[1]), seen[0])
            return carry, (window, carry)

        return jax.lax.scan(step, carry, (observations, resets))[1]

    def latest(self, windows: Tree) -> Tree:
        return windows if self.length == 1 else jax.tree.map(lambda leaf: leaf[:, -1], windows)

    def map_observations(self, function: Callable[[Tree], Tree], windows: Tree) -> Tree:
        """Applies a function of a batch of observations to all those in a batch of windows."""
        if self.length == 1:
            return function(windows)
        n = jax.tree.leaves(windows)[0].shape[0]
        results = function(jax.tree.map(lambda leaf: leaf.reshape(n * self.length, *leaf.shape[2:]), windows))
        return jax.tree.map(lambda leaf: leaf.reshape(n, self.length, *leaf.shape[1:]), results)

    def in_windows(self, rollout: Rollout) -> Rollout:
        """Returns the rollout with each observation as the window that the policy had, or would have had."""
        if self.length == 1:
            return rollout

        def replay(carry: Memory, step: Rollout) -> tuple[Memory, Rollout]:
            window, carry = self.look(carry, step.observation)
            step = step._replace(observation=window, next_observation=self.look(carry, step.next_observation)[0])
            return carry._replace(has_begun=~(step.terminated | step.truncated)), step

        return jax.lax.scan(replay, rollout.carry, rollout._replace(carry=()))[1]
