"""Moves arrays between pytrees and flat dicts keyed by path, such as "torso/dense_0/kernel"."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, suggest
from traxel.models.model import Tree
from traxel.models.names import names_of
from traxel.trainer.distributed import hosts

NamedArrays = dict[str, npt.NDArray[Any]]


def to_named(tree: Tree) -> NamedArrays:
    """Returns host copies, which later training cannot change."""
    return {name: np.array(leaf) for name, leaf in hosts.fetch(without_keys(tree)).items()}


def named_views(tree: Tree) -> NamedArrays:
    """The same without a copy of JAX's arrays on a CPU. While a view lives, XLA does not reuse its memory."""
    leaves = without_keys(tree)
    return {
        name: np.asarray(leaf) if isinstance(leaves[name], jax.Array) else np.array(leaf)
        for name, leaf in hosts.fetch(leaves).items()
    }


def without_keys(tree: Tree) -> dict[str, Any]:
    """Returns the leaves by name, with each random key as the integers that a file can hold."""
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in leaves_by_name(tree).items()}


def from_named(template: Tree, named: Mapping[str, Any]) -> Tree:
    """Returns `template` with each leaf replaced by the array of its name, where that fits."""

    def pick(name: str, leaf: Any) -> Any:
        if name not in named or not _fits(named[name], leaf):
            return leaf
        return jax.random.wrap_key_data(named[name], dtype=leaf.dtype) if _is_key(leaf) else named[name]

    leaves = [pick(name, leaf) for name, leaf in leaves_by_name(template).items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def replaced_by_name(tree: Tree, new: Tree) -> Tree:
    """Returns `tree` with copies of the arrays of `new` in place of those of their names, and refuses any misfit."""
    own, given = leaves_by_name(tree), to_named(new)
    for name, array in given.items():
        if name not in own:
            raise UsageError(f"The network has no array {name!r}.{suggest(name, own)}")
        if array.shape != own[name].shape:
            raise UsageError(f"{name} must have shape {own[name].shape}, but has {array.shape}.")
    return from_named(tree, {name: array.astype(own[name].dtype) for name, array in given.items()})


def under(prefix: str, named: NamedArrays) -> NamedArrays:
    """Returns the arrays whose names start with "prefix/", without that."""
    return {name.removeprefix(f"{prefix}/"): x for name, x in named.items() if name.startswith(f"{prefix}/")}


def mismatches(
    template: Tree, named: Mapping[str, Any], of_named: str = "in the checkpoint", of_template: str = "now"
) -> list[str]:
    """Returns a line for each array that only one side has, or whose shape or type differs."""
    wanted = leaves_by_name(template)
    return [
        f"{name}: {_shape_text(named.get(name))} {of_named}, {_shape_text(wanted.get(name))} {of_template}"
        for name in sorted(wanted.keys() | named.keys())
        if name not in wanted or name not in named or not _fits(named[name], wanted[name])
    ]


def list_some(lines: list[str], limit: int = 12) -> str:
    """Returns the first lines as an indented list, each after a line break."""
    rest = [f"... and {len(lines) - limit} more"] if len(lines) > limit else []
    return "".join(f"\n  {line}" for line in lines[:limit] + rest)


def leaves_by_name(tree: Tree) -> dict[str, Any]:
    return dict(zip(names_of(tree), jax.tree.leaves(tree), strict=True))


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _fits(stored: Any, leaf: Any) -> bool:
    wanted = jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf
    return stored.shape == wanted.shape and stored.dtype == wanted.dtype


def _shape_text(leaf: Any) -> str:
    return "absent" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
