"""Turns observations into the floats that a network's body takes."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array

from traxel.models.model import Tree
from traxel.rl.spaces import Space, map_space


def encode_observations(space: Space, observations: Tree) -> Tree:
    """Keeps the nesting and each Box's shape. Bytes are scaled to 0..1, and choices become one-hot."""
    return map_space(_encode, space, observations)


def _encode(space: Any, batch: Array) -> Array:
    if isinstance(space, spaces.Discrete):
        return _one_hot(batch, space.start, space.n)
    if isinstance(space, spaces.MultiDiscrete):
        columns = batch.reshape(batch.shape[0], space.nvec.size)
        choices = enumerate(zip(space.start.flat, space.nvec.flat, strict=True))
        return jnp.concatenate([_one_hot(columns[:, index], *choice) for index, choice in choices], axis=1)
    features = jnp.asarray(batch, jnp.float32)
    if isinstance(space, spaces.Box) and space.dtype == jnp.uint8 and space.high.max() == 255:
        features = features / 255
    return features if space.shape else features[:, None]


def _one_hot(values: Array, start: Any, n: Any) -> Array:
    return jax.nn.one_hot(values - int(start), int(n), dtype=jnp.float32)
