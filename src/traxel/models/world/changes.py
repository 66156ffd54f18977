"""A network's outputs as a prediction of the next observation: a change for each number, logits for each choice."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.models.world.ranges import Range, ValueRange, by_leaf
from traxel.models.world.serializer import MAX_BINS, Serializer

Outputs = Float[Array, "batch outputs"]


class BoxChange(NamedTuple):
    """The outputs are the elements' changes, in units of their usual change.

    Attributes:
      exceeds: The lower and upper bounds that the data does not keep to, and so neither does a prediction.
    """

    leaf: ValueRange
    usual_change: Float[Array, " entries"]
    exceeds: Bool[Array, "2 entries"]

    def losses(self, outputs: Outputs, before: Array, after: Array) -> Float[Array, "batch elements"]:
        change = (after.astype(jnp.float32) - before).reshape(outputs.shape)
        return jnp.square(outputs - change / self.usual_change[None])

    def follow(self, outputs: Outputs, before: Array, key: PRNGKeyArray, temperature: Any) -> Array:
        low, high = jnp.where(self.exceeds, np.array([[-np.inf], [np.inf]]), np.array([self.leaf.low, self.leaf.high]))
        after = jnp.clip(before.reshape(outputs.shape) + outputs * self.usual_change[None], low[None], high[None])
        return self.leaf.cast(jnp.round(after) if self.leaf.is_image else after).reshape(before.shape)


class NextChoice(NamedTuple):
    """The outputs are the logits of each element's options, one element after another."""

    leaf: ValueRange

    def losses(self, outputs: Outputs, before: Array, after: Array) -> Float[Array, "batch elements"]:
        log_probabilities = jax.nn.log_softmax(self._table(outputs))
        is_target = jax.nn.one_hot(self._serializer.serialize(after), log_probabilities.shape[-1], dtype=bool)
        return -jnp.where(is_target, log_probabilities, 0).sum(axis=-1)

    def follow(self, outputs: Outputs, before: Array, key: PRNGKeyArray, temperature: Any) -> Array:
        logits = self._table(outputs)
        return self._serializer.deserialize(
            (logits + temperature * jax.random.gumbel(key, logits.shape)).argmax(axis=-1)
        )

    @property
    def _serializer(self) -> Serializer:
        return Serializer(self.leaf, MAX_BINS)

    def _table(self, outputs: Outputs) -> Float[Array, "batch elements options"]:
        n_options = self._serializer.n_options.astype(int)[:, None]
        options = np.arange(n_options.max())[None]
        columns = np.cumsum(n_options, axis=0) - n_options + np.minimum(options, n_options - 1)
        return jnp.where((options < n_options)[None], outputs[:, columns], -jnp.inf)


class Changes(NamedTuple):
    """For a whole observation. The outputs are those of its `parts`, one for each leaf, side by side."""

    value_range: Range
    parts: Sequence[BoxChange | NextChoice]

    @classmethod
    def of(cls, value_range: Range, usual_change: Array, exceeds: Array) -> Self:
        fitted = zip(value_range.leaves, by_leaf(value_range, usual_change), by_leaf(value_range, exceeds), strict=True)
        return cls(value_range, [NextChoice(leaf) if leaf.is_discrete else BoxChange(leaf, *x) for leaf, *x in fitted])

    def loss(self, outputs: Outputs, before: Tree, after: Tree) -> Float[Array, " batch"]:
        """The mean over the elements of the squared error, or of the cross-entropy."""
        leaves = zip(self.parts, self.split(outputs), *map(self.value_range.flatten, (before, after)), strict=True)
        return jnp.concatenate([part.losses(*arrays) for part, *arrays in leaves], axis=1).mean(axis=1)

    def follow(self, outputs: Outputs, before: Tree, key: PRNGKeyArray, temperature: Any) -> Tree:
        """Returns the next observation. The temperature is that of its choices."""
        keys = jax.random.split(key, len(self.parts))
        leaves = zip(self.parts, self.split(outputs), self.value_range.flatten(before), keys, strict=True)
        return self.value_range.unflatten(part.follow(own, was, key, temperature) for part, own, was, key in leaves)

    def split(self, outputs: Array) -> list[Array]:
        ends = itertools.accumulate(map(n_features, self.value_range.leaves), initial=0)
        return [outputs[..., start:end] for start, end in itertools.pairwise(ends)]


def n_features(value_range: Range) -> int:
    """The width of a `Serializer`'s features, and of the outputs that predict them."""
    return sum(
        int(sum(leaf.high) - sum(leaf.low)) + leaf.size if leaf.is_discrete else leaf.size
        for leaf in value_range.leaves
    )


def has_choices(value_range: Range) -> bool:
    return any(leaf.is_discrete for leaf in value_range.leaves)
