"""Running statistics of observations and rewards."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from traxel.models.model import Tree
from traxel.rl.types import valid_rows

_CLIP = 10.0
_EPSILON = 1e-8


class Moments(NamedTuple):
    """The mean and variance of all the values seen so far."""

    n_seen: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        return cls(jnp.zeros((), jnp.float32), jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))

    def including(self, batch: Float[Array, "batch *shape"]) -> "Moments":
        """Pools the two groups: the variance within each, plus that between their means."""
        n_seen = self.n_seen + len(batch)
        share = len(batch) / n_seen
        shift = batch.mean(axis=0) - self.mean
        within = (1 - share) * self.variance + share * batch.var(axis=0)
        return Moments(n_seen, self.mean + share * shift, within + share * (1 - share) * shift**2)

    def standardize(self, batch: Float[Array, "batch *shape"]) -> Float[Array, "batch *shape"]:
        """clip((x - mean) / std, -10, 10)"""
        return jnp.clip((batch - self.mean[None]) * jax.lax.rsqrt(self.variance + _EPSILON)[None], -_CLIP, _CLIP)


class RewardScale(NamedTuple):
    """Divides rewards by the standard deviation of the discounted return so far."""

    moments: Moments
    discounted_return: Float[Array, " env"]

    @classmethod
    def empty(cls, n_envs: int) -> Self:
        return cls(Moments.empty(()), jnp.zeros(n_envs, jnp.float32))

    def including(
        self, reward: Float[Array, "time env"], done: Bool[Array, "time env"], gamma: float, valid: Tree = ()
    ) -> "RewardScale":
        """G_t = r_t + gamma G_{t-1}, starting again from 0 in each episode."""

        def accumulate(before: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            total = step[0] + gamma * before
            return jnp.where(step[1], 0, total), total

        latest, returns = jax.lax.scan(accumulate, self.discounted_return, (reward, done))
        return RewardScale(self.moments.including(valid_rows(returns.ravel(), valid)), latest)

    @property
    def unit(self) -> Float[Array, ""]:
        """The raw reward that a scaled reward of 1 stands for."""
        return jnp.sqrt(self.moments.variance + _EPSILON)

    def scale(self, reward: Float[Array, "time env"]) -> Float[Array, "time env"]:
        return jnp.clip(reward * jax.lax.rsqrt(self.moments.variance + _EPSILON), -_CLIP, _CLIP)
