"""Stock augmentation."""

from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.models.images import has_channels_first
from traxel.settings import checks


def shift_and_flip(
    images: npt.NDArray[Any], targets: Any, rng: np.random.Generator, max_shift: int = 2, flip: bool = True
) -> tuple[npt.NDArray[Any], Any]:
    """An `augment` function that moves each image at random, filling with zeros, and mirrors half of them.

    Args:
      images (array): A batch of images.
      targets (array): Their targets, which are returned as they are.
      rng: The generator that the pipeline passes.
      max_shift: The most pixels that an image moves each way.
      flip: Whether to mirror images from left to right.
    """
    margin, flip = checks.check_natural("max_shift", max_shift), checks.flag("flip", flip)
    if getattr(images, "ndim", None) not in (3, 4):
        raise UsageError(
            "shift_and_flip takes images, as [batch, H, W] with or without channels. Give another augment."
        )
    if images.ndim == 4 and has_channels_first(images.shape):
        moved, _ = shift_and_flip(np.moveaxis(images, 1, 3), targets, rng, margin, flip)
        return np.moveaxis(moved, 3, 1), targets
    n, height, width = images.shape[:3]
    padded = np.pad(images, [(0, 0), (margin, margin), (margin, margin), *[(0, 0)] * (images.ndim - 3)])
    tops, lefts = rng.integers(2 * margin + 1, size=(2, n))
    directions = rng.choice([1, -1], n) if flip else [1] * n
    crops = zip(padded, tops, lefts, directions, strict=True)
    return np.stack([image[y : y + height, x : x + width][:, ::way] for image, y, x, way in crops]), targets
