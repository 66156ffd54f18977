"""Sends many small arrays to the device as one, since each that crosses costs as much as an environment's step."""

from typing import Any

import jax
import numpy as np

from traxel.models.model import Tree

_MOST_PACKED_BYTES = 1 << 14


@jax.tree_util.register_pytree_node_class
class Packed:
    """A pytree whose small NumPy leaves lie in one array of 32-bit `words`. `form` says how to get them back."""

    def __init__(self, form: tuple[Any, ...], words: Any, others: list[Any]) -> None:
        self._form, self._words, self._others = form, words, others

    @classmethod
    def of(cls, tree: Tree) -> "Packed":
        leaves, structure = jax.tree_util.tree_flatten(tree)
        kinds: list[Any] = []
        words, others = [], []
        for leaf in leaves:
            if (
                type(leaf) is np.ndarray
                and leaf.nbytes <= _MOST_PACKED_BYTES
                and (leaf.itemsize == 4 or leaf.dtype.char in "?bB")
            ):
                kinds.append((leaf.shape, leaf.dtype))
                words.append(leaf.ravel().view(np.int32) if leaf.itemsize == 4 else leaf.ravel().astype(np.int32))
            else:
                kinds.append(None)
                others.append(leaf)
        return cls((structure, tuple(kinds)), np.concatenate(words), others)

    def unpack(self) -> Tree:
        (structure, kinds), others, leaves, start = self._form, iter(self._others), [], 0
        for kind in kinds:
            if kind is None:
                leaves.append(next(others))
                continue
            (shape, dtype), end = kind, start + int(np.prod(kind[0]))
            words, start = self._words[start:end].reshape(shape), end
            leaves.append(words.view(dtype) if dtype.itemsize == 4 else words.astype(dtype))
        return structure.unflatten(leaves)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (self._words, self._others), self._form

    @classmethod
    def tree_unflatten(cls, form: tuple[Any, ...], children: tuple[Any, ...]) -> "Packed":
        return cls(form, *children)
