"""The memory of a policy that reads its latest observations and actions, with a cache of what it has read.

Positions are absolute, so a window that slid by one step would void the cache. Instead it grows to `length` steps and
then drops its older half. Two caches, half a window apart, take turns: each reads every step once, and starts anew when
it is full. The window thus depends only on the step's position in its episode, which is all that learning needs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from traxel.errors import UsageError
from traxel.models import SerializedPolicy
from traxel.models.model import Tree
from traxel.models.world.world_model import Steps, at_time
from traxel.rl.batches import batch_dtype
from traxel.rl.networks.distributions import Distribution
from traxel.rl.networks.memory import StepWindow
from traxel.rl.spaces import Space, map_space
from traxel.rl.types import Rollout

_N_CACHES = 2


class StepMemory(NamedTuple):
    """All zeros at an episode's start.

    Attributes:
      observations, samples: The latest `StepWindow`'s.
      n_seen: Observations in this episode.
      last_sample: What the policy chose after the latest.
      caches: Keys and values, [env, cache, ...].
    """

    observations: Tree
    samples: Array
    n_seen: Int[Array, " env"]
    last_sample: Array
    caches: Tree


class StepHistory:
    """Stands in for an `ObservationHistory`. `variables` are those of the policy's torso."""

    needs_positions = True

    def __init__(self, space: Space, distribution: Distribution, body: SerializedPolicy, length: int) -> None:
        if length % _N_CACHES:
            raise UsageError(f"len_history_for_policy is {length}, but a serialized policy needs an even number.")
        self._space = space
        self._distribution, self._body, self.length = distribution, body, length
        self._half, self._blank_sample = length // _N_CACHES, distribution.blank_sample()
        self._cache_shapes = jax.eval_shape(lambda: body.start(1, body.n_tokens(length)))

    def initial_carry(self, n_envs: int) -> StepMemory:
        blank, cache = self._blank_sample, self._cache_shapes
        carry: Any = (
            map_space(lambda leaf: np.zeros((n_envs, self.length, *leaf.shape), batch_dtype(leaf)), self._space),
            np.zeros((n_envs, self.length, *blank.shape[1:]), blank.dtype),
            np.zeros(n_envs, np.int32),
            blank.repeat(n_envs, axis=0),
            jax.tree.map(lambda leaf: np.zeros((n_envs, _N_CACHES, *leaf.shape[1:]), leaf.dtype), cache.layers),
        )
        return StepMemory(*carry)

    def look(self, carry: StepMemory, observations: Tree) -> tuple[StepWindow, StepMemory]:
        """Leaves the caches behind."""
        seen, samples, _ = Steps(*carry[:3]).followed_by(carry.last_sample, observations)
        return StepWindow(seen, samples, carry.n_seen), carry._replace(
            observations=seen, samples=samples, n_seen=carry.n_seen + 1
        )

    def unroll(self, carry: Tree, observations: Tree, resets: Array) -> tuple[Tree, Tree]:
        raise UsageError("A SerializedPolicy reads actions too, which unroll is not given. Use in_windows and apply.")

    def latest(self, windows: StepWindow) -> Tree:
        return at_time(windows.observations, -1)

    def as_steps(self, windows: StepWindow, n_real: Array | None = None) -> Steps:
        """Returns what the body takes: the actions as the environment got them, and how many steps the policy sees."""
        samples, position = windows.samples, windows.position
        actions = self._distribution.to_action(samples.reshape(-1, *samples.shape[2:]))
        if n_real is None:
            n_real = 1 + jnp.where(position < self.length, position, self._half + position % self._half)
        return Steps(windows.observations, actions.reshape(*samples.shape[:2], *actions.shape[1:]), n_real)

    def read(
        self, variables: Tree, carry: StepMemory, observations: Tree
    ) -> tuple[Float[Array, "env width"], StepMemory]:
        """As `look`, through the caches. Returns the body's features."""
        n_before, action = self._n_before(carry.n_seen), self._distribution.to_action(carry.last_sample)
        features, caches = jax.vmap(
            lambda layers, n: self._body.apply(variables, layers, n, action, observations, method="read_step"), 1, 1
        )(carry.caches, n_before)
        is_second = (carry.n_seen >= self.length) & (n_before[:, 1] > n_before[:, 0])
        return jnp.where(is_second[:, None], features[:, 1], features[:, 0]), self.look(carry, observations)[
            1
        ]._replace(caches=caches)

    def refreshed(self, variables: Tree, carry: StepMemory) -> StepMemory:
        """Fills the caches anew, as these weights would have."""

        def fill(n_real: Array) -> Tree:
            steps = self.as_steps(StepWindow(*carry[:3]), n_real)
            return self._body.apply(variables, steps, method="read")[1].layers  # type: ignore[union-attr]

        return carry._replace(caches=jax.vmap(fill, 1, 1)(self._n_before(carry.n_seen - 1) + 1))

    def in_windows(self, rollout: Rollout) -> Rollout:
        def replay(carry: StepMemory, step: Rollout) -> tuple[StepMemory, Rollout]:
            window, carry = self.look(carry, step.observation)
            carry = carry._replace(last_sample=step.action)
            step = step._replace(observation=window, next_observation=self.look(carry, step.next_observation)[0])
            return carry._replace(n_seen=jnp.where(step.terminated | step.truncated, 0, carry.n_seen)), step

        return jax.lax.scan(replay, rollout.carry._replace(caches=()), rollout._replace(carry=()))[1]

    def _n_before(self, position: Array) -> Int[Array, "env cache"]:
        return (position[:, None] - self._half * jnp.arange(_N_CACHES)[None]) % self.length
