"""The processes of one run. Each function that exchanges anything must be called by all of them, in one order."""

import pickle
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from traxel.models.model import Tree

Value = TypeVar("Value")


def count() -> int:
    return jax.process_count()


def index() -> int:
    return jax.process_index()


def is_chief() -> bool:
    return index() == 0


def own_rows(n_rows: int) -> slice:
    share = n_rows // count()
    return slice(index() * share, (index() + 1) * share)


def gather(value: Value) -> list[Value]:
    """Returns every host's value, the chief's first."""
    if count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    # Each length compiles once, so there are few. A pickle ends by itself.
    padded = np.pad(data, (0, (1 << longest.bit_length()) - len(data)))
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def any_says(*flags: bool) -> list[bool]:
    return list(flags) if count() == 1 else multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def wait_for_all() -> None:
    any_says(False)


def fetch(tree: Tree) -> Tree:
    """As `jax.device_get`, also for arrays of which other hosts hold a part."""

    def whole(leaf: Any) -> Any:
        is_spread = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable and not leaf.is_fully_replicated
        return multihost_utils.process_allgather(leaf, tiled=True) if is_spread else leaf

    return jax.device_get(jax.tree.map(whole, tree))
