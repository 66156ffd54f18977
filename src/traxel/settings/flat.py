"""Shows groups of settings to callers, `help` and gin as one flat list of keyword arguments."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard, TypeVar

from traxel.settings import annotations
from traxel.settings.checks import Settings, check_names

Result = TypeVar("Result")


def flat_settings(function: Callable[..., Result]) -> Callable[..., Result]:
    """Replaces each keyword-only `Settings` parameter of a function by its fields, nested groups included.

    `__init__(self, env, *, ppo: PPOSettings)` is then called as `PPO(env, gamma=0.9)`.
    """
    parameters = inspect.signature(function).parameters.values()
    hints = annotations.evaluated({p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}, function)
    groups = {name: hint for name, hint in hints.items() if _is_group(hint)}
    fields = [field for group in groups.values() for field in _leaf_fields(group)]
    signature = inspect.Signature(
        [p for p in parameters if p.name not in groups]
        + [inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default) for f in fields]
    )

    @functools.wraps(function)
    def with_flat_settings(*args: Any, **options: Any) -> Result:
        check_names(function.__qualname__.removesuffix(".__init__"), options, signature.parameters)
        built = {name: _take_group(group, options) for name, group in groups.items()}
        return function(*args, **options, **built)

    del with_flat_settings.__wrapped__  # gin would follow it back to the grouped signature.
    with_flat_settings.__signature__ = signature  # type: ignore[attr-defined]
    return with_flat_settings


def flat_values(*groups: Settings) -> dict[str, Any]:
    """Returns the groups' values under the names that callers use."""
    values = {}
    for group in groups:
        for field in dataclasses.fields(group):
            value = getattr(group, field.name)
            values.update(flat_values(value) if _is_group(field.type) else {field.name: value})
    return values


def _is_group(annotation: Any) -> TypeGuard[type[Settings]]:
    return inspect.isclass(annotation) and issubclass(annotation, Settings)


def _leaf_fields(group: type[Settings]) -> Iterator[dataclasses.Field[Any]]:
    for field in dataclasses.fields(group):
        yield from _leaf_fields(field.type) if _is_group(field.type) else [field]


def _take_group(group: type[Settings], options: dict[str, Any]) -> Settings:
    values = {}
    for field in dataclasses.fields(group):
        if _is_group(field.type):
            values[field.name] = _take_group(field.type, options)
        elif field.name in options:
            values[field.name] = options.pop(field.name)
    return group(**values)
