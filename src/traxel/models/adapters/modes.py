"""Tells a user's function whether it is training, by whichever name it takes that."""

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
