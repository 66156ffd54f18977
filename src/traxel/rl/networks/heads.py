"""Heads: what a policy network computes from the features of one of its towers."""

import dataclasses
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.networks.distributions import Distribution

Features = Float[Array, "batch width"]

INPUTS = "inputs"
"""In place of a tower: the encoded observations, flattened, with no body between."""


class Head(Protocol):
    """Pure functions over weights of its own. `apply` may take more than the features, as a critic takes the action."""

    @property
    def tower(self) -> str:
        """Whose features it reads."""

    def init(self, key: PRNGKeyArray, width: int) -> Tree: ...

    def apply(self, weights: Tree, features: Features, /, *args: Any, **kwargs: Any) -> Any: ...


@dataclasses.dataclass(frozen=True)
class LinearHead:
    """A head of one linear layer, for the `heads` of a policy's network.

    Attributes:
      n_outputs: The size of its output.
      gain: The scale of its first weights. Outputs start at about this times the size of the features.
      tower: The body whose features it reads, or 'inputs' for the encoded observation itself.
    """

    n_outputs: int
    gain: float = 1.0
    tower: str = "torso"

    def init(self, key: PRNGKeyArray, width: int) -> Tree:
        """Returns the head's first weights.

        Args:
          key (random key): The random key that chooses them.
          width: The number of features.
        """
        kernel = jax.random.normal(key, (width, self.n_outputs), jnp.float32) * (self.gain / math.sqrt(width))
        return {"kernel": kernel, "bias": jnp.zeros(self.n_outputs, jnp.float32)}

    def apply(self, weights: Tree, features: Features) -> Array:
        """Returns the head's output.

        Args:
          weights (pytree): The head's own weights.
          features: The output of its tower.
        """
        return features @ weights["kernel"] + weights["bias"][None]


class DistributionHead:
    """A distribution's parameters: a layer's `n_outputs`, then `n_shared` log standard deviations for all states."""

    tower = "torso"

    def __init__(self, distribution: Distribution, initial_std: float = 1.0) -> None:
        # A small layer starts the policy near uniform, whatever the body does.
        self._layer = LinearHead(distribution.n_outputs, gain=0.01)
        self._n_shared, self._initial_std = distribution.n_shared, initial_std

    def init(self, key: PRNGKeyArray, width: int) -> Tree:
        weights = self._layer.init(key, width)
        if self._n_shared:
            weights["log_std"] = jnp.full(self._n_shared, math.log(self._initial_std), jnp.float32)
        return weights

    def apply(self, weights: Tree, features: Features) -> Array:
        outputs = self._layer.apply(weights, features)
        if not self._n_shared:
            return outputs
        log_std = jnp.broadcast_to(weights["log_std"], (outputs.shape[0], self._n_shared))
        return jnp.concatenate([outputs, log_std], axis=1)
