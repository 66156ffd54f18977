"""What a Flax module sows. It is no state, and only a capture gets it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from traxel import capture
from traxel.models.names import names_of


def offer_sown(by_path: Mapping[tuple[Any, ...], Any]) -> None:
    """`sow` keeps a tuple with an entry for each call. A name gets their index only if there are several."""
    values = {
        "/".join(map(str, path)): value[0] if type(value) is tuple and len(value) == 1 else value
        for path, value in by_path.items()
    }
    leaves = zip(names_of(values), jax.tree.leaves(values), strict=True)
    if numbers := {name: leaf for name, leaf in leaves if _is_numeric(leaf)}:
        capture.offer(capture.SOWN, numbers)


def _is_numeric(leaf: Any) -> bool:
    """Anything can be sown, also text and random keys."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    return isinstance(leaf, int | float)
