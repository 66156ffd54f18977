"""Values to symbols, and back."""

import copy
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.world.ranges import NestedRange, Range, ValueRange, as_range, by_leaf, check_ranges, narrowed
from traxel.settings import checks

MAX_BINS = 2**20
"""float32 can tell no more apart."""


class Serializer:
    """Writes each element of a Box as `precision` digits, the most significant first, and each choice as one symbol.

    Args:
      space: A Box, Discrete, MultiDiscrete or MultiBinary.
      vocab_size: The digits' base.
      precision: Digits for each element of a Box.
      ranges: In place of the Box's bounds: (low, high), or a list with that or None for each element.

    Attributes:
      representation_length: Symbols for one value.
      significance_map: For each of them, its place among its element's digits.
      n_options: For each of them, how many symbols can stand there.
    """

    def __init__(self, space: Any, vocab_size: int, precision: int = 2, ranges: Any = None) -> None:
        value_range: ValueRange = narrowed(as_range(space, takes_image=False), "ranges", check_ranges("ranges", ranges))
        self.value_range = value_range
        self._base = checks.whole_number(2)("vocab_size", vocab_size)
        self._n_digits = 1 if value_range.is_discrete else checks.check_count("precision", precision)
        self._low: Any = np.array(value_range.low, np.float32)
        self._high: Any = np.array(value_range.high, np.float32)
        self.representation_length = value_range.size * self._n_digits
        self.significance_map = np.tile(np.arange(self._n_digits), value_range.size)
        self.n_options = (
            self._high - self._low + 1 if value_range.is_discrete else np.full(self.representation_length, self._base)
        )
        if self.n_options.max() > self._base:
            raise UsageError(
                f"vocab_size is {self._base}, but {value_range.space()} needs {self.n_options.max():.0f}. Raise it."
            )
        if not value_range.is_discrete and self._base ** min(self._n_digits, MAX_BINS.bit_length()) > MAX_BINS:
            raise UsageError(f"vocab_size ** precision is more than {MAX_BINS:,} bins, the limit. Lower either.")

    @property
    def parts(self) -> list[Self]:
        """As a `NestedSerializer`'s."""
        return [self]

    def within(self, fitted: Float[Array, "2 entries"], is_replaced: Any = False) -> Self:
        """Returns a copy with these lowest and highest values for bounds that are infinite, or `is_replaced`."""
        if self.value_range.has_fixed_bounds:
            return self
        bounded: Self = copy.copy(self)
        own = np.stack([self._low, self._high])
        bounds = jnp.where(is_replaced | ~np.isfinite(own), fitted, own)
        bounded._low, bounded._high = bounds[0], bounds[1]
        return bounded

    def serialize(self, values: Any) -> Int[Array, "*batch length"]:
        """A value beyond its range gets the nearest bin."""
        with jax.numpy_rank_promotion("allow"):
            if self.value_range.is_discrete:
                return (self._flat(values) - self._low).astype(jnp.int32)
            n_bins = self._base**self._n_digits
            bins = jnp.clip(self._shares(values) * n_bins, 0, n_bins - 1).astype(jnp.int32)
            return (bins[..., None] // self._places() % self._base).reshape(
                *bins.shape[:-1], self.representation_length
            )

    def deserialize(self, symbols: Int[Array, "*batch length"]) -> Array:
        """Returns the centre of each bin."""
        batch_shape = symbols.shape[:-1]
        with jax.numpy_rank_promotion("allow"):
            if self.value_range.is_discrete:
                return (
                    jnp.minimum(symbols + self._low, self._high)
                    .astype(jnp.int32)
                    .reshape(*batch_shape, *self.value_range.shape)
                )
            bins = (jnp.reshape(symbols, (*batch_shape, self.value_range.size, self._n_digits)) * self._places()).sum(
                axis=-1
            )
            values = self._low + (bins + 0.5) / self._base**self._n_digits * self._span()
            values = self.value_range.cast(jnp.round(values)) if self.value_range.is_image else values
            return values.reshape(*batch_shape, *self.value_range.shape)

    def features(self, values: Any) -> Float[Array, "*batch features"]:
        """For a network that takes numbers: each range becomes -1 to 1, and each choice one-hot."""
        with jax.numpy_rank_promotion("allow"):
            if not self.value_range.is_discrete:
                return 2 * self._shares(values) - 1
            n_options = self.n_options.astype(int)
            options = np.concatenate([np.arange(n) for n in n_options])
            return (jnp.repeat(self.serialize(values), n_options, axis=-1) == options).astype(jnp.float32)

    def _flat(self, values: Any) -> Array:
        values, shape = jnp.asarray(values), self.value_range.shape
        if values.shape[values.ndim - len(shape) :] != shape:
            raise UsageError(
                f"Values of {self.value_range.space()} must end in shape {shape}, but have {values.shape}."
            )
        return values.reshape(*values.shape[: values.ndim - len(shape)], self.value_range.size)

    def _shares(self, values: Any) -> Array:
        return (self._flat(values) - self._low) / jnp.where(self._span() > 0, self._span(), 1)

    def _span(self) -> Array:
        if isinstance(self._low, np.ndarray) and not self.value_range.is_bounded:
            raise UsageError(f"{self.value_range.space()} is unbounded. Give ranges.")
        return self._high - self._low

    def _places(self) -> Any:
        return self._base ** np.arange(self._n_digits - 1, -1, -1, dtype=np.int32)


class NestedSerializer:
    """Writes the leaves of a Dict or Tuple one after another. Its `parts` are their serializers."""

    def __init__(self, value_range: NestedRange, vocab_size: int, precision: int) -> None:
        self.value_range = value_range
        self.parts = [Serializer(leaf, vocab_size, precision) for leaf in value_range.leaves]
        self.representation_length = sum(part.representation_length for part in self.parts)
        self.significance_map = np.concatenate([part.significance_map for part in self.parts])
        self.n_options = np.concatenate([part.n_options for part in self.parts])

    def within(self, fitted: Float[Array, "2 entries"], is_replaced: Any = False) -> Self:
        bounded: Self = copy.copy(self)
        per_leaf = (by_leaf(self.value_range, x) for x in jnp.broadcast_arrays(fitted, is_replaced))
        bounded.parts = list(map(Serializer.within, self.parts, *per_leaf))
        return bounded

    def serialize(self, values: Tree) -> Int[Array, "*batch length"]:
        return jnp.concatenate(list(map(Serializer.serialize, self.parts, self.value_range.flatten(values))), axis=-1)

    def deserialize(self, symbols: Int[Array, "*batch length"]) -> Tree:
        ends = itertools.accumulate((part.representation_length for part in self.parts), initial=0)
        pieces = (symbols[..., start:end] for start, end in itertools.pairwise(ends))
        return self.value_range.unflatten(map(Serializer.deserialize, self.parts, pieces))

    def features(self, values: Tree) -> Float[Array, "*batch features"]:
        return jnp.concatenate(list(map(Serializer.features, self.parts, self.value_range.flatten(values))), axis=-1)


def serializer_for(value_range: Range, vocab_size: int, precision: int) -> Serializer | NestedSerializer:
    if isinstance(value_range, NestedRange):
        return NestedSerializer(value_range, vocab_size, precision)
    return Serializer(value_range, vocab_size, precision)


def interleave(
    actions: Int[Array, "batch time a"], observations: Int[Array, "batch time o"]
) -> Int[Array, "batch tokens"]:
    """Returns 0, o_0, a_1, o_1, a_2, ..., where each action is the one that led to the observation after it."""
    tokens = jnp.concatenate([actions, observations], axis=2).reshape(actions.shape[0], -1)
    return jnp.pad(tokens[:, actions.shape[2] :], [(0, 0), (1, 0)])
