"""Follows the arguments of an object's constructors, from the subclass's down to the base's."""

import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from traxel.errors import UsageError
from traxel.secrets import is_secret, redact
from traxel.settings.checks import Settings
from traxel.settings.describe import condensed, describe
from traxel.settings.flat import flat_values

Class = TypeVar("Class", bound=type)

_MARK = "records_arguments"


class Constructor(NamedTuple):
    """One class's `__init__`.

    Attributes:
      parameters: Those with a name, but for `self`.
      is_open: Whether it has `**kwargs`.
      arguments: What a call gave it, by name. A group of settings counts as its fields.
    """

    owner: type
    parameters: Mapping[str, inspect.Parameter]
    is_open: bool
    arguments: Mapping[str, Any] = {}

    @property
    def is_traxels(self) -> bool:
        return self.owner.__module__.startswith("traxel.")


_calls: dict[int, list[Constructor]] = {}


def record_arguments(kind: Class) -> Class:
    """Makes `constructor_calls` see this class's constructor, or the one that it has from a mixin."""
    owner = next(base for base in kind.__mro__ if "__init__" in vars(base))
    initialize = vars(owner)["__init__"]
    if hasattr(initialize, _MARK):
        return kind
    constructor, signature = _constructor_of(owner), inspect.signature(initialize)
    by_position = [name for name, each in constructor.parameters.items() if each.kind is not each.KEYWORD_ONLY]

    @functools.wraps(initialize)
    def recording(self: Any, /, *args: Any, **options: Any) -> None:
        arguments: dict[str, Any] = {}
        for name, value in [*zip(by_position, args, strict=False), *options.items()]:
            arguments |= flat_values(value) if isinstance(value, Settings) else {name: value}
        is_outermost = id(self) not in _calls
        _calls.setdefault(id(self), []).append(constructor._replace(arguments=arguments))
        try:
            initialize(self, *args, **options)
        finally:
            if is_outermost:  # An argument may be large, and the object done with it.
                del _calls[id(self)]

    vars(recording).update({_MARK: True, "__signature__": signature})  # gin does not follow `__wrapped__`.
    kind.__init__ = recording  # type: ignore[misc]
    return kind


def constructor_calls(instance: object) -> list[Constructor]:
    """Returns those that have begun, the outermost first. Once the object is built, there are none."""
    return list(_calls.get(id(instance), ()))


def constructors_of(kind: type) -> list[Constructor]:
    """Returns the class's constructor, and those that its `**kwargs` lead to.

    A mixin's that has no `**kwargs` does not end the list, since a subclass calls it beside the base's.
    """
    found: list[Constructor] = []
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            found.append(_constructor_of(base))
            if not found[-1].is_open and (len(found) == 1 or hasattr(vars(base)["__init__"], _MARK)):
                break
    return found


def keywords_of(kind: type) -> dict[str, inspect.Parameter]:
    """Returns the parameters of `constructors_of`. Where two share a name, the subclass's counts."""
    return {name: each for found in reversed(constructors_of(kind)) for name, each in found.parameters.items()}


def check_takes(caller: str, kind: type, names: Iterable[str]) -> None:
    """Refuses a class whose constructors would not take these keywords."""
    known, last = keywords_of(kind), constructors_of(kind)[-1]
    if not last.is_open and (unknown := [name for name in names if name not in known]):
        raise UsageError(
            f"{caller} gives {kind.__name__} {', '.join(unknown)}, which the constructor of {last.owner.__name__} does "
            "not take. Add **settings to it, and pass them on to the base's."
        )


def own_settings(instance: object, known: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments and defaults that the user's constructors add to Traxel's, while the object is being built.

    One that has the name of a base's parameter, and is not passed on to it, comes after its class: `MyAwr.gamma`.

    Args:
      instance: Its class and bases went through `record_arguments`.
      known: The settings that Traxel records anyway.
    """
    calls = constructor_calls(instance)
    stock = [call for call in calls if call.is_traxels]
    taken = {*known, *stock[0].parameters}
    passed_on = [*known.values(), *(value for call in stock for value in call.arguments.values())]
    values: dict[str, Any] = {}
    for index, call in enumerate(calls):
        if not call.is_traxels:
            defaults = {name: each.default for name, each in call.parameters.items() if each.default is not each.empty}
            for name, value in (defaults | dict(call.arguments)).items():
                namesake = next((base for base in calls[index + 1 :] if name in base.parameters), None)
                is_kept_back = name in call.parameters and namesake and name not in namesake.arguments
                if not name.startswith("_"):
                    values[f"{call.owner.__name__}.{name}" if is_kept_back else name] = value
    places = [call.arguments.get(name) for call in stock for name in ("output_dir", "train_env", "eval_env")]

    def is_passed_on(value: Any) -> bool:
        """Under another name, as `folder` is for `output_dir`. Equal numbers and words may be one object by chance."""
        if isinstance(value, str | os.PathLike):
            return any(isinstance(each, str | os.PathLike) and str(each) == str(value) for each in places)
        return not isinstance(value, int | float | tuple | None) and any(value is each for each in passed_on)

    return {
        name: redact(describe(value), name) if is_secret(name) else condensed(value)
        for name, value in values.items()
        if name not in taken and not is_passed_on(value)
    }


def _constructor_of(owner: type) -> Constructor:
    _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return Constructor(owner, named, any(each.kind is each.VAR_KEYWORD for each in parameters))
