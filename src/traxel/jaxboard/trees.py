"""Gives each leaf of a nested dict, or of any pytree, its tag."""

import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from traxel.errors import UsageError

_MAX_DEPTH = 32
_COMMON_LEAVES = (float, int, str, np.ndarray, np.generic)


def is_device_array(value: Any) -> bool:
    """A tracer counts as one. Nothing is, in a program that has not imported JAX."""
    return not isinstance(value, _COMMON_LEAVES) and isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_traced(value: Any) -> bool:
    return "jax.core" in sys.modules and isinstance(value, getattr(sys.modules["jax.core"], "Tracer", ()))


def tagged_leaves(tree: Any, prefix: str, is_leaf: Callable[[Any], bool] = lambda node: False) -> dict[str, Any]:
    """A tag is the prefix and the keys on the way to the leaf, joined by slashes. None is no leaf, as in JAX."""
    if not isinstance(prefix, str):
        raise UsageError(f"prefix must be text, but is {prefix!r}.")
    leaves: dict[str, Any] = {}

    def visit(tag: str, node: Any, depth: int) -> None:
        if isinstance(node, _COMMON_LEAVES) or is_leaf(node) or (children := _children(node)) is None:
            if not tag:
                raise UsageError(
                    f"The first argument must be a dict by tag, or another pytree, but is of type "
                    f"{type(node).__name__}. The step comes second, and a common start of the tags is `prefix=`."
                )
            if tag in leaves:
                raise UsageError(f"Two values have the tag {tag!r}. Rename one.")
            leaves[tag] = node
        elif depth == _MAX_DEPTH:
            raise UsageError(f"Cannot write {tag!r}. It is nested more than {_MAX_DEPTH} deep, or holds itself.")
        else:
            for key, child in children:
                visit(f"{tag}/{key}" if tag and key != "" else tag or str(key), child, depth + 1)

    visit(prefix.removesuffix("/"), tree, 0)
    return leaves


def tagged_arrays(tree: Any, prefix: str) -> dict[str, Any]:
    """Takes a list of numbers for one array, and leaves out the functions and random keys that models hold."""
    leaves = tagged_leaves(tree, prefix, _is_list_of_numbers)
    return {tag: leaf for tag, leaf in leaves.items() if not callable(leaf) and not _is_random_key(leaf)}


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    if node is None:
        return ()
    if is_device_array(node) or "jax" not in sys.modules:
        return None
    from traxel.jaxboard import devices

    return devices.children(node)


def _is_list_of_numbers(node: Any) -> bool:
    return type(node) in (list, tuple) and bool(node) and all(isinstance(item, numbers.Real) for item in node)


def _is_random_key(leaf: Any) -> bool:
    return is_device_array(leaf) and not isinstance(leaf.dtype, np.dtype)
