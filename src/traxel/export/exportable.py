"""What is exported: a function between named arrays."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy.typing as npt

from traxel.models.model import Tree

Arrays = dict[str, npt.NDArray[Any]]


@dataclasses.dataclass(frozen=True)
class NamedWeights:
    """All that a format without a function holds.

    Attributes:
      weights: What training would change.
      model_state: What else the network uses. A function holds it as constants.
      metadata: Plain data that describes the run and its network.
    """

    weights: Arrays
    model_state: Arrays
    metadata: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Exportable(NamedWeights):
    """Inputs and outputs lead with a batch axis.

    Attributes:
      function: `(weights, inputs) -> outputs`, each a dict of arrays.
      examples: A valid batch of one for each input, in the order in which the formats take them.
      output_names: The same order for the outputs.
    """

    function: Callable[[Arrays, Mapping[str, Any]], Mapping[str, Any]]
    examples: Arrays
    output_names: list[str]


def named_leaves(prefix: str, tree: Tree) -> dict[str, Any]:
    """Names each leaf `prefix_key_...`, in letters, digits and underscores, which every format accepts."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        words = [prefix, *(jax.tree_util.keystr((key,), simple=True) for key in path)]
        name = re.sub(r"\W", "_", "_".join(words), flags=re.ASCII).lower()
        while name in named:
            name += "_"
        named[name] = leaf
    return named
