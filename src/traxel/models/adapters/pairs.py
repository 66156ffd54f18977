"""Two bare functions."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxtyping import PRNGKeyArray

from traxel.models.adapters.modes import key_arguments, mode_arguments
from traxel.models.model import Model, Tree


def from_pair(init: Callable[..., Any], apply: Callable[..., Any]) -> Model:
    """Takes the two of a `Model`; or, with no state, `init(key, inputs)` and `apply(weights, inputs)`."""
    if len(inspect.signature(apply).parameters) == len(("weights", "state", "inputs", "key", "train")):
        return Model(init, apply)

    def with_state(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        return apply(weights, inputs, **key_arguments(apply, key), **mode_arguments(apply, train)), state

    return Model(lambda key, inputs: (init(key, inputs), {}), with_state)
