"""All that Traxel needs from gin beyond its public API. The dependency is pinned to 0.5 for this."""

import inspect
from collections.abc import Iterator
from typing import Any

import gin

MACRO = "gin.macro"

Call = tuple[str, str]
"""A scope, and a configurable's full name."""


def full_names() -> list[str]:
    return [name for name, _ in gin.config._REGISTRY.items()]


def matching_names(name: str) -> list[str]:
    return list(gin.config._REGISTRY.matching_selectors(name))


def short_name(full_name: str) -> str:
    """Optax's names keep their module, to show where their documentation is."""
    return full_name if full_name.startswith("optax.") else gin.config._REGISTRY.minimal_selector(full_name)


def parameters_of(full_name: str) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(gin.config._REGISTRY[full_name].wrapped).parameters)
    except ValueError:
        return {}


def calls_so_far() -> dict[Call, dict[str, Any]]:
    """Returns, for each call, the arguments that came from a binding or a default and not from Python."""
    return {call: dict(arguments) for call, arguments in gin.config._OPERATIVE_CONFIG.items()}


def references_in(value: Any) -> Iterator[Any]:
    """Yields each @reference and %macro, with its `config_key` (a `Call`) and whether to `evaluate` it."""
    return gin.config.iterate_references([value])
