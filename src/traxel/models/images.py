"""Brings images of any common layout to the one that convolutions take."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from traxel.errors import UsageError

Images = Float[Array, "batch height width channel"]


def has_channels_first(shape: Sequence[int]) -> bool:
    """The channels are whichever end of the image is the shorter; the last in a tie."""
    return shape[-3] < shape[-1]


def layout_of(shape: Sequence[int]) -> tuple[tuple[int, int], bool]:
    """Returns an image's sides, and whether its channels come first. A square grid may have more channels than rows.

    An image without channels counts as channels first, since that is where an axis of history goes.
    """
    is_first = len(shape) == 2 or (shape[0] != shape[1] and (shape[1] == shape[2] or has_channels_first(shape)))
    height, width = shape[-2:] if is_first else shape[:2]
    return (height, width), is_first


def as_images(module: Any, x: Any) -> Images:
    """Takes [batch, H, W], with or without channels. An axis of history after the batch becomes channels."""
    if getattr(x, "ndim", None) not in (3, 4, 5):
        shapes = jax.tree.map(lambda leaf: leaf.shape[1:], x)
        raise UsageError(f"{type(module).__name__} takes images, but its input has shape {shapes}. Use an MLP.")
    if x.dtype == jnp.uint8:
        weights = jax.tree.leaves(module.variables.get("params"))
        x = (x / 255).astype(weights[0].dtype if weights else jnp.float32)  # Float32 would undo bfloat16 compute.
    if x.ndim == 3:
        return x[..., None]
    if has_channels_first(x.shape) if module.channels_first is None else module.channels_first:
        x = jnp.moveaxis(x, -3, -1)
    return jnp.moveaxis(x, 1, 3).reshape(x.shape[0], *x.shape[2:4], -1) if x.ndim == 5 else x
