"""Action masks that come in batches from outside: from a policy's caller, or from a dataset."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.spaces import Space


def own_masks(observations: Any) -> Any:
    """Returns those in the key of an observation, a batch or a list of them, or None."""
    if isinstance(observations, list) and observations:
        found = [own_masks(each) for each in observations]
        return None if any(each is None for each in found) else found
    return observations.get(masks.KEY) if isinstance(observations, Mapping) else None


def as_mask_batch(action_space: Space, given: Any, n: int) -> Any:
    """Takes `n` masks of any form that an environment may give: listed, stacked, or as a tuple of stacked parts.

    Returns uint8 [n, option]. The values of a traced mask cannot be looked at, so only its shape is checked.
    """
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    xp: Any = jnp if is_traced else np
    if getattr(given, "shape", None) == (n, masks.n_options(action_space)) and given.dtype.kind in "biuf":
        batch = xp.asarray(given)
    else:
        is_parts = isinstance(given, tuple) and _holds_parts(action_space, given, n)
        rows = _rows_of_parts(given) if is_parts else list(given) if np.iterable(given) else []
        if len(rows) != n:
            raise UsageError(
                f"A batch of {n} observations needs {n} action masks, one in each row, but has {len(rows)}."
            )
        batch = xp.stack([masks.in_one_row(action_space, row, xp) for row in rows])
    if not is_traced and (is_odd := (batch != 0) & (batch != 1)).any():
        raise masks.values_error(f"{batch[is_odd][0]:g}")
    return (batch != 0).astype(np.uint8)


def _holds_parts(action_space: Space, given: tuple[Any, ...], n: int) -> bool:
    """Tells a tuple with [n, option] for each choice from `n` whole masks, as a vector environment's `call` gives."""
    if not isinstance(action_space, spaces.MultiDiscrete):
        return False
    sizes = action_space.nvec
    if not _has_shapes(given, sizes, n):
        return False
    if len(given) == n > 1 and sizes.ndim == 1 and (sizes == sizes[0]).all():
        raise UsageError(
            f"A tuple of {n} arrays of shape {(n, int(sizes[0]))} could hold one for each choice, or one for each "
            "observation. Give a list of the observations' masks."
        )
    return True


def _has_shapes(parts: Any, sizes: Any, n: int) -> bool:
    if not sizes.ndim:
        return getattr(parts, "shape", None) == (n, sizes)
    is_as_long = isinstance(parts, tuple) and len(parts) == len(sizes)
    return is_as_long and all(_has_shapes(part, size, n) for part, size in zip(parts, sizes, strict=True))


def _rows_of_parts(parts: Any) -> list[Any]:
    return list(zip(*map(_rows_of_parts, parts), strict=True)) if isinstance(parts, tuple) else list(parts)
