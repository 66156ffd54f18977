"""All that Traxel needs from gin beyond its public API. The dependency is pinned to 0.5 for this."""

import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import gin
from gin import config_parser

from traxel.settings.constructors import keywords_of
from traxel.trainer import Trainer

MACRO = "gin.macro"

_INFINITY = re.compile(r"-?inf\b")

Call = tuple[str, str]
"""A scope, and a configurable's full name."""


class Parser(config_parser.ConfigParser):
    """Also reads `inf`, which people type, and which the first release wrote into `config.gin`."""

    def parse_value(self) -> Any:
        token = self.current_token
        if infinity := _INFINITY.match(token.line, token.start[1]):
            for _ in range(1 + (token.string == "-")):
                self._advance()
            return float(infinity[0])
        return super().parse_value()


def parse_value(text: str) -> Any:
    return Parser(text, gin.config.ParserDelegate()).parse_value()


def module_of(import_line: str) -> str:
    return Parser(import_line, gin.config.ParserDelegate()).parse_statement().module


def full_names() -> list[str]:
    return [name for name, _ in gin.config._REGISTRY.items()]


def matching_names(name: str) -> list[str]:
    return list(gin.config._REGISTRY.matching_selectors(name))


def short_name(full_name: str) -> str:
    """Optax's names keep their module, to show where their documentation is."""
    return full_name if full_name.startswith("optax.") else gin.config._REGISTRY.minimal_selector(full_name)


def parameters_of(full_name: str) -> dict[str, inspect.Parameter]:
    """A class's own signature would be its metaclass's, which for NNX and Equinox takes anything.

    A trainer also has those that its `**kwargs` lead to.
    """
    try:
        parameters = list(inspect.signature(constructor_of(full_name)).parameters.items())
    except ValueError:
        return {}
    wrapped = gin.config._REGISTRY[full_name].wrapped
    own = dict(parameters[1:] if inspect.isclass(wrapped) else parameters)
    return own | keywords_of(wrapped) if is_trainer(full_name) else own


def takes(full_name: str, parameter: str) -> bool:
    """Whether gin would let it be bound."""
    try:
        gin.config.ParsedBindingKey.parse(("", full_name, parameter))
    except ValueError:
        return False
    return True


def is_trainer(full_name: str) -> bool:
    wrapped = gin.config._REGISTRY[full_name].wrapped
    return inspect.isclass(wrapped) and issubclass(wrapped, Trainer)


def names_of(classes: Iterable[type]) -> list[str]:
    """Returns the full names of those that gin knows, in the order given."""
    return [name for kind in classes for name, each in gin.config._REGISTRY.items() if each.wrapped is kind]


def can_be_written(value: Any) -> bool:
    return gin.config._is_literally_representable(value)


def wrapped_and_wrapper(full_name: str) -> tuple[Any, Any]:
    configurable = gin.config._REGISTRY[full_name]
    return configurable.wrapped, configurable.wrapper


def constructor_of(full_name: str) -> Any:
    """Returns the function that takes a configurable's arguments."""
    wrapped = gin.config._REGISTRY[full_name].wrapped
    return gin.config._find_class_construction_fn(wrapped) if inspect.isclass(wrapped) else wrapped


def calls_so_far() -> dict[Call, dict[str, Any]]:
    """Returns, for each call, the arguments that came from a binding or a default and not from Python."""
    return {call: dict(arguments) for call, arguments in gin.config._OPERATIVE_CONFIG.items()}


def items_in(value: Any) -> Iterator[Any]:
    """Yields the value, and all that its brackets hold."""
    return gin.config._iterate_flattened_values(value)


def is_reference(value: Any) -> bool:
    return isinstance(value, gin.config.ConfigurableReference)


def references_in(value: Any) -> Iterator[Any]:
    """Yields each @reference and %macro, with its `config_key` (a `Call`) and whether to `evaluate` it."""
    return gin.config.iterate_references([value])
