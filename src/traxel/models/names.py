"""The names of a model's arrays, such as "torso/dense_0/kernel", and the patterns that choose among them."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax

from traxel.models.model import Tree


class Place(NamedTuple):
    """Where an array lies. `name` is its name without the `collection`, and so starts with that of its layer."""

    name: str
    collection: str = ""


def names_of(tree: Tree) -> list[str]:
    """In the order of the leaves."""
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)]


def starts_with(name: str, prefix: str) -> bool:
    """A prefix covers whole parts of a name: `dense_1` does not match `dense_10/kernel`."""
    return not prefix or f"{name}/".startswith(f"{prefix}/")


def covers(pattern: str, name: str) -> bool:
    """Takes a prefix, which may hold wildcards."""
    prefix = pattern.strip("/")
    return starts_with(name, prefix) or fnmatch.fnmatchcase(f"{name}/", f"{prefix}/*")


def places_of(weights: Collection[str], state: Iterable[str]) -> dict[str, Place]:
    """Returns the place of every array, by its name.

    Flax linen puts a collection in front of a layer's state: "batch_stats/norm/mean" belongs with "norm/scale". In a
    policy, the body's name comes before that. A checkpoint holds only names, so a collection is told by having no
    weights under it.
    """
    layers = {"/".join(name.split("/")[:depth]) for name in weights for depth in (1, 2)}

    def place(name: str) -> Place:
        parts = name.split("/")
        for index, part in enumerate(parts[:-2][:2]):
            if "/".join(parts[: index + 1]) not in layers and not part.isdigit():
                return Place("/".join(parts[:index] + parts[index + 1 :]), part)
        return Place(name)

    return {name: Place(name) for name in weights} | {name: place(name) for name in state}


def is_chosen(patterns: Sequence[str], *names: str) -> bool:
    """The last pattern that covers any of an array's names decides. A leading "!" leaves out, at first from all."""
    for pattern in reversed(patterns):
        if any(covers(pattern.removeprefix("!"), name) for name in names):
            return not pattern.startswith("!")
    return bool(patterns) and patterns[0].startswith("!")


def covered(patterns: Sequence[str], places: dict[str, Place]) -> list[str]:
    """Returns the names of the arrays that the patterns choose, with or without their collection."""
    return [name for name, place in places.items() if is_chosen(patterns, name, place.name)]
