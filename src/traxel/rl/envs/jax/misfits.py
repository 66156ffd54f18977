"""Holds a compiled environment's observations to their space by the rules of host environments.

Compiled code cannot raise, so it notes a value that does not fit, and the host looks at the note later. A misfit is
three floats: which leaf of the space, counted from 1, or 0 for none; the value; and the character of the value's type.
A space of floats alone holds any value, and its misfit is `()`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array

from traxel.models.model import Tree
from traxel.rl.batches import batch_dtype, in_shape, misfit_error
from traxel.rl.masks import unmasked_space
from traxel.rl.spaces import Space, map_space
from traxel.trainer.distributed import hosts


def conform(space: Space, observation: Tree) -> tuple[Tree, Tree]:
    """Returns one observation in its space's shapes and a batch's types, and its misfit."""
    shaped = map_space(lambda leaf, x: in_shape(leaf, jnp.asarray(x)[None])[0], space, observation)
    limited = _limited_leaves(space, shaped)
    misfit: Tree = jnp.zeros(3, jnp.float32) if limited else ()
    for number, (leaf, values) in enumerate(limited, start=1):
        if not (isinstance(leaf, spaces.Box) and np.can_cast(values.dtype, leaf.dtype)):
            misfit = earlier(misfit, _misfit(number, leaf, values))
    return map_space(lambda leaf, x: x.astype(batch_dtype(leaf)), space, shaped), misfit


def earlier(first: Tree, second: Tree) -> Tree:
    """Keeps each misfit of `first`, and takes that of `second` where it has none."""
    return jax.tree.map(lambda old, new: jnp.where(old[..., :1] > 0, old, new), first, second)


def check(space: Space, misfits: Tree) -> None:
    """Waits for a batch of misfits, and raises if there is one."""
    for notes in map(np.asarray, hosts.fetch(jax.tree.leaves(misfits))):
        if notes[:, 0].any():
            number, value, character = notes[notes[:, 0].argmax()]
            leaf, dtype = _limited_leaves(space)[int(number) - 1][0], np.dtype(chr(int(character)))
            problem = f"where {leaf.dtype} is due" if isinstance(leaf, spaces.Box) else f"is not in {leaf}"
            raise misfit_error(unmasked_space(space), f"{dtype} {value:g} {problem}")


def _limited_leaves(space: Space, *values: Tree) -> list[tuple[Any, ...]]:
    leaves: list[tuple[Any, ...]] = []
    map_space(lambda *leaf: leaves.append(leaf), space, *values)
    return [leaf for leaf in leaves if leaf[0].dtype.kind != "f"]


def _misfit(number: int, space: Any, values: Array) -> Array:
    low, high = (np.asarray(limit, np.float32) for limit in _limits(space))
    floats = values.astype(jnp.float32)
    is_wrong = (floats < low) | (floats > high) | (floats != floats.round())
    value = floats.max(where=is_wrong, initial=-jnp.inf)
    return jnp.array([number * is_wrong.any(), value, ord(values.dtype.char)], jnp.float32)


def _limits(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    if isinstance(space, spaces.MultiBinary) or space.dtype == bool:
        return 0, 1
    return np.iinfo(space.dtype).min, np.iinfo(space.dtype).max
