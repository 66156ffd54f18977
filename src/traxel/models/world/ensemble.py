"""Ensembles: several networks that predict the same step, each as a Gaussian, and differ where data is lacking."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.models.network import activate
from traxel.models.world.changes import Changes

_LOG_VARIANCE_BOUNDS = -10.0, 0.5


class StackedMLP(linen.Module):
    """An MLP for each member, all in one array for each layer. They share their inputs."""

    n_members: int
    layer_widths: Sequence[int]
    activation_fn: str = "silu"

    @linen.compact
    def __call__(self, inputs: Float[Array, "batch features"]) -> Float[Array, "batch members width"]:
        stacked = linen.vmap(linen.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        x = jnp.broadcast_to(inputs, (self.n_members, *inputs.shape))
        for index, width in enumerate(self.layer_widths):
            x = stacked(width, name=f"dense_{index}")(activate(self.activation_fn, x) if index else x)
        return x.swapaxes(0, 1)


class Forecast(NamedTuple):
    """What each member predicts of a batch of steps, as the outputs that `changes` takes.

    Attributes:
      log_variance: Of each output, before it is bounded; None without noise. That of a choice's logits is not read.
    """

    changes: Changes
    mean: Float[Array, "batch members outputs"]
    log_variance: Float[Array, "batch members outputs"] | None = None

    def loss(self, before: Tree, after: Tree) -> Float[Array, " batch"]:
        """The mean of the members' own."""
        each = jax.vmap(lambda mean, log_variance: self.changes.loss(mean, before, after, log_variance), 1)
        return each(self.mean, self._bounded_log_variance()).mean(axis=0)

    def follow(self, before: Tree, key: PRNGKeyArray, temperature: Array) -> Tree:
        """Draws from a random member for each row. The temperature scales how far that lies from the members' mean."""
        member_key, noise_key = jax.random.split(key)
        n, n_members = self.mean.shape[:2]
        drawn = jnp.arange(n), jax.random.randint(member_key, (n,), 0, n_members)
        mean, log_variance = self.mean.mean(axis=1), self._bounded_log_variance()
        outputs = mean + temperature * (self.mean[drawn] - mean)
        return self.changes.follow(
            outputs, before, noise_key, temperature, None if log_variance is None else log_variance[drawn]
        )

    def disagreement(self) -> Float[Array, " batch"]:
        """The root mean square, over the elements, of the members' standard deviation."""
        variances = jax.vmap(self.changes.expected, 1)(jax.lax.stop_gradient(self.mean)).var(axis=0)
        return jnp.sqrt(variances.sum(axis=1) / self.changes.value_range.size)

    def _bounded_log_variance(self) -> Array | None:
        """Softly, as in PETS (Chua et al., 2018), so that a gradient is left near the bounds."""
        if self.log_variance is None:
            return None
        lowest, highest = _LOG_VARIANCE_BOUNDS
        return lowest + jax.nn.softplus(highest - jax.nn.softplus(highest - self.log_variance) - lowest)
