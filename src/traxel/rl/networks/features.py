"""Encoders, which turn windows of raw observations into what a network's body takes."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, Bool

from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.batches import blank_observations
from traxel.rl.networks.distributions import FORBIDDEN
from traxel.rl.networks.memory import ObservationHistory
from traxel.rl.networks.normalization import Moments
from traxel.rl.networks.step_memory import StepHistory
from traxel.rl.spaces import Space, map_space

Allowed = Bool[Array, "batch option"] | None


class Encoder:
    """Makes floats of observations, and may standardize them. An action mask is no part of what it gives."""

    def __init__(self, space: Space, history: Any, should_normalize: bool = False) -> None:
        self._space, self._seen_space = space, masks.unmasked_space(space)
        self._history: ObservationHistory = history
        self._should_normalize = should_normalize

    def init(self) -> dict[str, Tree]:
        """Returns its part of the model state."""
        if not self._should_normalize:
            return {}
        encoded = encode_observations(self._seen_space, blank_observations(self._seen_space, 1))
        return {"normalizer": jax.tree.map(lambda leaf: Moments.empty(leaf.shape[1:]), encoded)}

    def observe(self, state: Tree, observations: Tree) -> Tree:
        if not self._should_normalize:
            return state
        inputs = encode_observations(self._seen_space, self._seen(observations))
        return state | {"normalizer": jax.tree.map(lambda x, m: m.including(x), inputs, state["normalizer"])}

    def encode(self, state: Tree, windows: Tree) -> Tree:
        def encode_each(observations: Tree) -> Tree:
            inputs = encode_observations(self._seen_space, observations)
            if "normalizer" in state:
                return jax.tree.map(lambda leaf, moments: moments.standardize(leaf), inputs, state["normalizer"])
            return inputs

        return self._history.map_observations(encode_each, self._seen(windows))

    def allowed(self, windows: Tree) -> Allowed:
        """Returns what each window's latest observation allows, or None without masks."""
        _, mask = masks.split(self._space, windows)
        if mask is None:
            return None
        allowed = (mask if self._history.length == 1 else mask[:, self._history.length - 1]) != 0
        # An episode's final observation may allow nothing, and still be bootstrapped from.
        return allowed | ~allowed.any(axis=1, keepdims=True)

    def _seen(self, observations: Tree) -> Tree:
        return masks.split(self._space, observations)[0]


class RawEncoder(Encoder):
    """For a body that scales observations by itself."""

    def encode(self, state: Tree, windows: Tree) -> Tree:
        return self._seen(windows)


class StepEncoder(Encoder):
    """For a body that reads actions too."""

    def __init__(self, space: Space, history: StepHistory) -> None:
        super().__init__(space, history)
        self._as_steps = history.as_steps

    def encode(self, state: Tree, windows: Tree) -> Tree:
        return self._as_steps(windows)


def masked(parameters: Array, allowed: Allowed) -> Array:
    return parameters if allowed is None else jnp.where(allowed, parameters, FORBIDDEN)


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
