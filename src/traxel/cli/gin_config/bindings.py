"""A config as a list of bindings, each of which knows where it was written."""

import dataclasses
import enum
from typing import Any

from traxel.cli.gin_config import internals

Key = tuple[str, str, str]
"""A scope, a configurable's full name and a parameter. A macro's name is its scope."""


class Source(enum.Enum):
    """Where a binding comes from decides what follows if it has no effect."""

    COMMAND_LINE = enum.auto()
    TOP_FILE = enum.auto()
    INCLUDED_FILE = enum.auto()
    TRAXEL = enum.auto()  # A shipped config, or the config.gin that a run wrote.


@dataclasses.dataclass(frozen=True)
class Binding:
    key: Key
    value: Any
    source: Source
    place: str

    @property
    def name(self) -> str:
        return name_of(self.key)


@dataclasses.dataclass
class Config:
    """Everything that was read, in order: the last binding of a key is the one in force."""

    imports: list[str] = dataclasses.field(default_factory=list)
    bindings: list[Binding] = dataclasses.field(default_factory=list)

    def in_force(self) -> dict[Key, Binding]:
        return {binding.key: binding for binding in self.bindings}


def name_of(key: Key) -> str:
    scope, configurable, parameter = key
    if configurable == internals.MACRO:
        return scope
    return f"{scope}/{internals.short_name(configurable)}.{parameter}".removeprefix("/")
