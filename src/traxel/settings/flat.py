"""Shows groups of settings to callers, `help` and gin as one flat list of keyword arguments."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NewType, TypeGuard, TypeVar, cast, get_args, get_origin

from traxel.errors import UsageError
from traxel.secrets import redact
from traxel.settings import annotations
from traxel.settings.checks import Settings, check_names

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

GivenNames = NewType("GivenNames", frozenset[str])
"""A keyword-only parameter of this type is hidden from callers, and receives the names of the arguments they gave."""

_groups: weakref.WeakKeyDictionary[Any, list[type[Settings]]] = weakref.WeakKeyDictionary()


def flat_settings(function: Callable[..., Result]) -> Callable[..., Result]:
    """Replaces each keyword-only `Settings` parameter of a function by its fields, nested groups included.

    `__init__(self, env, *, ppo: PPOSettings)` is then called as `PPO(env, gamma=0.9)`.

    A positional parameter `shared: RLSettings | None = None` may also be given whole, and flat keywords beside it
    replace its fields. The function never receives None for it.

    Args:
      function: A function or constructor with parameters whose types are subclasses of `Settings`.
    """
    parameters = inspect.signature(function).parameters
    hints = {p.name: p.annotation for p in parameters.values() if p.kind is p.KEYWORD_ONLY}
    hints = annotations.evaluated(hints, function)
    groups = {name: hint for name, hint in hints.items() if _is_group(hint)}
    for_names = [name for name, hint in hints.items() if hint is GivenNames]
    optional = {p.name: group for p in parameters.values() if (group := _optional_group(p, function))}
    fields = [field for group in (groups | optional).values() for field in _leaf_fields(group)]
    flat = [_as_parameter(field) for field in fields]
    kept = [p for p in parameters.values() if p.name not in (*groups, *for_names)]
    signature = inspect.signature(function).replace(parameters=sorted(kept + flat, key=lambda p: p.kind))
    passes_keywords_on = any(p.kind is p.VAR_KEYWORD for p in kept)
    owner = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def with_flat_settings(*args: Any, **options: Any) -> Result:
        if not passes_keywords_on:
            check_names(owner, options, signature.parameters)
        built: dict[str, Any] = dict.fromkeys(for_names, frozenset([*list(parameters)[: len(args)], *options]))
        built |= {name: _take_group(group, options) for name, group in groups.items()}
        positional = list(args)
        for name, group in optional.items():
            index = list(parameters).index(name)
            whole = args[index] if index < len(args) else options.pop(name, None)
            if whole is not None and not isinstance(whole, group):
                raise UsageError(
                    f"{name} must be of the type {group.__name__}, but is {redact(whole)!r}. Give settings by keyword."
                )
            if index < len(args):
                positional[index] = _take_group(group, options, whole)
            else:
                built[name] = _take_group(group, options, whole)
        return function(*positional, **options, **built)

    del with_flat_settings.__wrapped__  # gin would follow it back to the grouped signature.
    with_flat_settings.__signature__ = signature  # type: ignore[attr-defined]
    _groups[with_flat_settings] = [inner for group in (groups | optional).values() for inner in _with_nested(group)]
    return with_flat_settings


def groups_of(function: Callable[..., Any]) -> list[type[Settings]]:
    """Returns the groups of settings whose fields `flat_settings` has made keywords of this function."""
    return _groups.get(inspect.unwrap(function), []) if inspect.isfunction(function) else []


def typed_as(signature: Function) -> Callable[[Callable[..., Any]], Function]:
    """Shows editors and type checkers a function's flat keywords, which `signatures` holds. It changes nothing."""
    return lambda function: cast(Function, function)


def flat_values(*groups: Settings) -> dict[str, Any]:
    """Returns the groups' values under the names that callers use.

    Args:
      *groups: Instances of subclasses of `Settings`.
    """
    values = {}
    for group in groups:
        for field in dataclasses.fields(group):
            value = getattr(group, field.name)
            values.update(flat_values(value) if _is_group(field.type) else {field.name: value})
    return values


def _is_group(annotation: Any) -> TypeGuard[type[Settings]]:
    return inspect.isclass(annotation) and issubclass(annotation, Settings)


def _with_nested(group: type[Settings]) -> Iterator[type[Settings]]:
    yield group
    for field in dataclasses.fields(group):
        if _is_group(field.type):
            yield from _with_nested(field.type)


def _leaf_fields(group: type[Settings]) -> Iterator[dataclasses.Field[Any]]:
    for field in dataclasses.fields(group):
        yield from _leaf_fields(field.type) if _is_group(field.type) else [field]


def _as_parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    hint = get_args(field.type)[0] if get_origin(field.type) is Annotated else field.type
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=hint)


def _optional_group(parameter: inspect.Parameter, function: Callable[..., Any]) -> type[Settings] | None:
    if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or parameter.default is not None:
        return None
    hint = annotations.without_none(parameter.annotation, function)
    return hint if _is_group(hint) else None


def _take_group(group: type[Settings], options: dict[str, Any], whole: Settings | None = None) -> Settings:
    values = {}
    for field in dataclasses.fields(group):
        if _is_group(field.type):
            values[field.name] = _take_group(field.type, options, getattr(whole, field.name, None))
        elif field.name in options:
            values[field.name] = options.pop(field.name)
    if whole is None:
        return group(**values)
    is_changed = any(value is not getattr(whole, name) for name, value in values.items())
    return dataclasses.replace(whole, **values) if is_changed else whole
