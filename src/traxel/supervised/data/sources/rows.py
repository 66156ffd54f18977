"""Equally long columns, seen as a dataset of examples."""

import collections
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.supervised.data.batch import is_list, to_numbers
from traxel.supervised.data.sources.mapped import FileRows


class Rows:
    """Takes the columns as a tuple, a dict or a data frame."""

    def __init__(self, name: str, columns: Any) -> None:
        columns = as_dict(columns) if is_frame(columns) or isinstance(columns, Mapping) else columns
        parts, self._structure = jax.tree.flatten(columns, lambda node: is_list(node) and node is not columns)
        self._parts: list[Any] = list(map(by_position, parts))
        self._length = common_length(name, tuple(parts))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Any:
        return jax.tree.unflatten(self._structure, [part[number] for part in self._parts])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    @property
    def arrays(self) -> list[Any]:
        """Those columns that are arrays of numbers."""
        return [part for part in self._parts if isinstance(part, np.ndarray | FileRows) and part.dtype.kind in "biuf"]


def is_frame(candidate: Any) -> bool:
    """pandas's or Polars's."""
    return hasattr(candidate, "columns") and hasattr(candidate, "dtypes")


def as_dict(columns: Any) -> dict[Any, Any]:
    """JAX sorts the keys of a plain dict, and a frame's columns have an order."""
    if is_frame(columns):
        return collections.OrderedDict((name, columns[name].to_numpy()) for name in columns.columns)
    return columns if isinstance(columns, collections.OrderedDict) else dict(columns)


def without_frames(inputs: Tree, like: Tree) -> Tree:
    """Takes pandas's objects for arrays, and a frame for the dict of columns that the model was trained on."""
    if is_frame(inputs) and isinstance(like, dict) and set(like) <= set(inputs.columns):
        inputs = {key: inputs[key] for key in like}
    return jax.tree.map(
        lambda leaf: to_numbers("The inputs", leaf) if hasattr(leaf, "to_numpy") else leaf, inputs, is_leaf=is_list
    )


def by_position(column: Any) -> Any:
    """pandas would look a number up among its labels."""
    return getattr(column, "iloc", column)


def lengths_of(columns: Any) -> list[int | None]:
    leaves = jax.tree.leaves(columns, is_list)
    return [len(leaf) if isinstance(leaf, Sized) and getattr(leaf, "shape", None) != () else None for leaf in leaves]


def common_length(name: str, columns: Any) -> int:
    lengths = lengths_of(columns)
    if len(set(lengths)) != 1 or lengths[0] is None:
        raise UsageError(
            f"The arrays of {name} must each have one entry for every example, but have lengths {lengths}."
        )
    return lengths[0]
