"""What trainers ask of a model: two pure functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxtyping import PRNGKeyArray

Tree = Any
"""A pytree of arrays."""


@dataclasses.dataclass(frozen=True)
class Model:
    """A network as an init/apply pair. Inputs and outputs lead with a batch axis.

    Attributes:
      init (Callable): `(key, inputs) -> (weights, state)`. `state` is what gradients do not train, such as batch norm's
        statistics.
      apply (Callable): `(weights, state, inputs, key, train) -> (outputs, new_state)`. `train` is a Python bool.
    """

    init: Callable[[PRNGKeyArray, Tree], tuple[Tree, Tree]]
    apply: Callable[[Tree, Tree, Tree, PRNGKeyArray, bool], tuple[Tree, Tree]]
