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
LogVariance = Outputs | None
PerElement = Float[Array, "batch elements"]


class BoxChange(NamedTuple):
    """The outputs are the elements' changes, in units of their usual change.

    Attributes:
      exceeds: The lower and upper bounds that the data does not keep to, and so neither does a prediction.
    """

    leaf: ValueRange
    usual_change: Float[Array, " entries"]
    exceeds: Bool[Array, "2 entries"]

    def losses(self, outputs: Outputs, before: Array, after: Array, log_variance: LogVariance = None) -> PerElement:
        change = (after.astype(jnp.float32) - before).reshape(outputs.shape)
        errors = jnp.square(outputs - change / self.usual_change[None])
        return errors if log_variance is None else _with_gradient_of_beta_nll(errors, log_variance)

    def follow(
        self, outputs: Outputs, before: Array, key: PRNGKeyArray, temperature: Any, log_variance: LogVariance = None
    ) -> Array:
        if log_variance is not None:
            outputs += temperature * jnp.exp(log_variance / 2) * jax.random.normal(key, outputs.shape)
        low, high = jnp.where(self.exceeds, np.array([[-np.inf], [np.inf]]), np.array([self.leaf.low, self.leaf.high]))
        after = jnp.clip(before.reshape(outputs.shape) + outputs * self.usual_change[None], low[None], high[None])
        return self.leaf.cast(jnp.round(after) if self.leaf.is_image else after).reshape(before.shape)

    def expected(self, outputs: Outputs) -> Outputs:
        return outputs


class NextChoice(NamedTuple):
    """The outputs are the logits of each element's options, one element after another."""

    leaf: ValueRange

    def losses(self, outputs: Outputs, before: Array, after: Array, log_variance: LogVariance = None) -> PerElement:
        log_probabilities = jax.nn.log_softmax(self._table(outputs))
        is_target = jax.nn.one_hot(self._serializer.serialize(after), log_probabilities.shape[-1], dtype=bool)
        return -jnp.where(is_target, log_probabilities, 0).sum(axis=-1)

    def follow(
        self, outputs: Outputs, before: Array, key: PRNGKeyArray, temperature: Any, log_variance: LogVariance = None
    ) -> Array:
        logits = self._table(outputs)
        return self._serializer.deserialize(
            (logits + temperature * jax.random.gumbel(key, logits.shape)).argmax(axis=-1)
        )

    def expected(self, outputs: Outputs) -> Array:
        """The options' probabilities."""
        return jax.nn.softmax(self._table(outputs)).reshape(outputs.shape[0], -1)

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

    def loss(
        self, outputs: Outputs, before: Tree, after: Tree, log_variance: LogVariance = None
    ) -> Float[Array, " batch"]:
        """The mean over the elements of the squared error, or of the cross-entropy."""
        flatten = self.value_range.flatten
        leaves = zip(
            self.parts, self.split(outputs), flatten(before), flatten(after), self.split(log_variance), strict=True
        )
        return jnp.concatenate([part.losses(*arrays) for part, *arrays in leaves], axis=1).mean(axis=1)

    def follow(
        self, outputs: Outputs, before: Tree, key: PRNGKeyArray, temperature: Any, log_variance: LogVariance = None
    ) -> Tree:
        """Returns the next observation. At a temperature of 0 it is the likeliest."""
        keys, earlier = jax.random.split(key, len(self.parts)), self.value_range.flatten(before)
        leaves = zip(self.parts, self.split(outputs), earlier, keys, self.split(log_variance), strict=True)
        return self.value_range.unflatten(
            part.follow(own, was, key, temperature, spread) for part, own, was, key, spread in leaves
        )

    def expected(self, outputs: Outputs) -> Array:
        """The changes as they are, and probabilities in place of logits."""
        leaves = zip(self.parts, self.split(outputs), strict=True)
        return jnp.concatenate([part.expected(own) for part, own in leaves], axis=1)

    def split(self, outputs: Array | None) -> list[Any]:
        """Returns each part's share."""
        ends = itertools.accumulate(map(n_features, self.value_range.leaves), initial=0)
        return [None if outputs is None else outputs[..., start:end] for start, end in itertools.pairwise(ends)]


def n_features(value_range: Range) -> int:
    """The width of a `Serializer`'s features, and of the outputs that predict them."""
    return sum(
        int(sum(leaf.high) - sum(leaf.low)) + leaf.size if leaf.is_discrete else leaf.size
        for leaf in value_range.leaves
    )


def has_choices(value_range: Range) -> bool:
    return any(leaf.is_discrete for leaf in value_range.leaves)


def _with_gradient_of_beta_nll(squared_errors: Array, log_variance: Array) -> Array:
    """Keeps the errors' value, which can be read on a curve and compared between models, as a likelihood cannot.

    Beta-NLL (Seitzer et al., 2022) weighs the Gaussian's negative log-likelihood by its standard deviation. Without
    that weight, the mean would neglect just those steps that it fits badly.
    """
    constant = jax.lax.stop_gradient
    nll = constant(jnp.exp(log_variance / 2)) * (squared_errors * jnp.exp(-log_variance) + log_variance)
    return constant(squared_errors) + (nll - constant(nll))
