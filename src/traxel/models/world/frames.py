"""An image as a grid of patches, and the prediction of the next one as a choice of a level for each pixel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.models.images import layout_of
from traxel.models.world.ranges import ValueRange

LEAST_SIDE = 5

_MOST_PATCHES_A_SIDE = 21
_FIRST_ODDS_OF_STAYING = 50

Patches = Float[Array, "*batch rows columns values"]


def is_frame(leaf: ValueRange) -> bool:
    """Whether the array can be taken for an image: [H, W], [H, W, C] or [C, H, W]."""
    holds_intensities = not leaf.is_discrete or leaf.kind == "binary"
    return holds_intensities and len(leaf.shape) in (2, 3) and min(layout_of(leaf.shape)[0]) >= LEAST_SIDE


class Layout(NamedTuple):
    """Its methods take any leading axes."""

    shape: tuple[int, ...]
    height: int
    width: int
    has_channels_first: bool

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self:
        (height, width), has_channels_first = layout_of(shape)
        return cls(tuple(shape), height, width, has_channels_first)

    @property
    def n_channels(self) -> int:
        return math.prod(self.shape) // (self.height * self.width)

    @property
    def patch_side(self) -> int:
        """In a small image each pixel is a patch. An 84x84 frame has patches of 4x4."""
        return math.ceil(max(self.height, self.width) / _MOST_PATCHES_A_SIDE)

    def channels_last(self, images: Any) -> Any:
        if len(self.shape) == 2:
            return images[..., None]
        return images.swapaxes(-3, -2).swapaxes(-2, -1) if self.has_channels_first else images

    def to_patches(self, images: Array) -> Patches:
        """Pads with zeros to whole patches. A patch's values are its pixels in turn, each with all its channels."""
        pixels, side = self.channels_last(images), self.patch_side
        batch = pixels.shape[:-3]
        pixels = jnp.pad(pixels, [*[(0, 0)] * len(batch), (0, -self.height % side), (0, -self.width % side), (0, 0)])
        rows, columns = pixels.shape[-3] // side, pixels.shape[-2] // side
        patches = pixels.reshape(*batch, rows, side, columns, side * self.n_channels).swapaxes(-3, -2)
        return patches.reshape(*batch, rows, columns, side * side * self.n_channels)

    def from_patches(self, patches: Patches) -> Array:
        (*batch, rows, columns, _), side = patches.shape, self.patch_side
        pixels = patches.reshape(*batch, rows, columns, side, side * self.n_channels).swapaxes(-3, -2)
        pixels = pixels.reshape(*batch, rows * side, columns * side, self.n_channels)[
            ..., : self.height, : self.width, :
        ]
        return (jnp.moveaxis(pixels, -1, -3) if self.has_channels_first else pixels).reshape(*batch, *self.shape)


def shares_of(images: Any, value_range: Any) -> Any:
    """Maps the lowest value to 0 and the highest to 1."""
    return (images.astype(np.float32) - value_range[0]) / (value_range[1] - value_range[0])


class NextFrame(NamedTuple):
    """Each channel of each pixel has a softmax over its options: to move to one of some levels, or to stay as it is.

    It stays unless moving is likelier, and else takes the likeliest level. So no frame is a blend of two, and a still
    background is copied exactly.

    Attributes:
      value_range: The levels lie evenly from the lowest value to the highest.
      values: What a pixel becomes when it moves to a level.
    """

    leaf: ValueRange
    value_range: Float[Array, " 2"]
    values: Float[Array, "channels levels"]

    @property
    def stay(self) -> int:
        """The last option."""
        return self.values.shape[1]

    def losses(self, outputs: Patches, before: Array, after: Array) -> Float[Array, "batch elements"]:
        """The cross-entropy of the option that comes nearest to the truth."""
        old, new = (Layout.of(self.leaf.shape).to_patches(x.astype(jnp.float32)) for x in (before, after))
        levels = _nearest_levels(new, self.value_range, self.stay)
        options = jnp.where(abs(old - new) <= abs(self._values_at(levels) - new), self.stay, levels)
        log_probabilities = jax.nn.log_softmax(self._logits(outputs))
        return -(log_probabilities * jax.nn.one_hot(options, self.stay + 1)).sum(axis=-1).reshape(after.shape[0], -1)

    def follow(self, outputs: Patches, before: Array, key: PRNGKeyArray, temperature: Any) -> Array:
        """It draws nothing: pixels that were sampled each by itself would not make one scene."""
        layout, logits = Layout.of(self.leaf.shape), self._logits(outputs)
        of_levels, of_staying = logits[..., : self.stay], logits[..., self.stay]
        stays = of_staying >= jax.nn.logsumexp(of_levels, axis=-1)
        moved = self.leaf.cast(layout.from_patches(self._values_at(of_levels.argmax(axis=-1))))
        return jnp.where(layout.from_patches(stays), before, moved)

    def _logits(self, outputs: Patches) -> Float[Array, "batch rows columns values options"]:
        logits = outputs.reshape(*outputs.shape[:3], -1, self.stay + 1)
        is_staying = np.arange(self.stay + 1).reshape(1, 1, 1, 1, -1) == self.stay
        return logits + jnp.asarray(is_staying * math.log(_FIRST_ODDS_OF_STAYING * self.stay), logits.dtype)

    def _values_at(self, levels: Int[Array, "batch rows columns values"]) -> Patches:
        channels = np.arange(levels.shape[-1]).reshape(1, 1, 1, -1) % len(self.values)
        return jnp.asarray(self.values)[channels, levels]


def n_outputs(layout: Layout, n_levels: int) -> int:
    """For each patch."""
    return layout.patch_side**2 * layout.n_channels * (n_levels + 1)


def bounds_of(leaf: ValueRange) -> Any:
    """Returns the space's lowest and highest value, or 0 and 1 if it does not say."""
    low, high = min(leaf.low), max(leaf.high)
    return np.array([low, high] if leaf.is_bounded and low < high else [0, 1], np.float32)


def fit_range(leaf: ValueRange, before: Any, after: Any) -> Any:
    """Bytes often use only a few of their 256 values, which must not share a level."""
    low, high = min(before.min(), after.min()), max(before.max(), after.max())
    return np.array([low, high], np.float32) if low < high else bounds_of(leaf)


def fit_values(leaf: ValueRange, before: Any, after: Any, value_range: Any, n_levels: int) -> Any:
    """Gives each level the value that pixels most often change to, so that a drawn object has its true colour."""
    layout, centres = Layout.of(leaf.shape), np.linspace(value_range[0], value_range[1], n_levels)
    values = np.tile(centres if leaf.dtype == np.float32 else centres.round(), (layout.n_channels, 1))
    before, after = layout.channels_last(before), layout.channels_last(after)
    for channel, own in enumerate(values):
        has_changed = before[..., channel] != after[..., channel]
        seen, counts = np.unique(after[..., channel][has_changed], return_counts=True)
        commonest_first = seen[np.argsort(-counts, kind="stable")]
        levels, firsts = np.unique(_nearest_levels(commonest_first, value_range, n_levels), return_index=True)
        own[levels] = commonest_first[firsts]
    return values.clip(*value_range).astype(np.float32)


def _nearest_levels(images: Any, value_range: Any, n_levels: int) -> Any:
    return (shares_of(images, value_range).clip(0, 1) * (n_levels - 1)).round().astype(np.int32)
