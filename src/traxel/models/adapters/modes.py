"""Tells a user's function whether it is training, by whichever name it takes that."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

# The names that modules give their mode argument, each with its value while training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}


def mode_arguments(call: Callable[..., Any], train: bool) -> dict[str, Any]:
    accepted = inspect.signature(call).parameters
    return {name: train == when_training for name, when_training in _MODE_ARGUMENTS.items() if name in accepted}


def key_arguments(call: Callable[..., Any], key: Any) -> dict[str, Any]:
    return {name: key for name in ("key", "rng") if name in inspect.signature(call).parameters}


def call_in_evaluation_mode(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Overrides whatever mode the caller has passed, by position or by name."""
    bound = inspect.signature(call).bind(*args, **kwargs)
    bound.arguments.update(mode_arguments(call, train=False))
    return call(*bound.args, **bound.kwargs)


def hold_in_evaluation_mode(layer: Any) -> None:
    """Changes a copy of an NNX or Equinox layer in place. Its parent may pass it a mode, which beats its own."""
    for name, when_training in _MODE_ARGUMENTS.items():
        if name in vars(layer) and isinstance(vars(layer)[name], bool | None):
            object.__setattr__(layer, name, not when_training)
    if callable(layer) and mode_arguments(type(layer).__call__, train=False):
        kind: Any = type(layer)
        object.__setattr__(layer, "__class__", _always_evaluating(kind))


@functools.cache
def _always_evaluating(kind: Any) -> type:
    class Frozen(kind):
        @functools.wraps(kind.__call__)
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return call_in_evaluation_mode(kind.__call__, self, *args, **kwargs)

    return Frozen
