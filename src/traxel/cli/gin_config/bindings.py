"""A config as a list of bindings, each of which knows where it was written."""

import dataclasses
import enum
from pathlib import Path
from typing import Any

import gin

from traxel.cli.gin_config import internals

Key = tuple[str, str, str]
"""A scope, a configurable's full name and a parameter. A macro's name is its scope."""

TRAIN = "traxel.supervised.train"


class Source(enum.Enum):
    """Only the user's own bindings must have an effect."""

    COMMAND_LINE = enum.auto()
    FILE = enum.auto()
    TRAXEL = enum.auto()  # A shipped config, or the config.gin that a run wrote.


@dataclasses.dataclass(frozen=True)
class Binding:
    """One parameter's or macro's value.

    Attributes:
      file: The file that it is written in, if any.
      run_config: The `config.gin` of a run, if the binding came by way of one and so perhaps from a stranger.
    """

    key: Key
    value: Any
    source: Source
    place: str
    file: Path | None = None
    run_config: Path | None = None

    @property
    def name(self) -> str:
        return name_of(self.key)


@dataclasses.dataclass
class Config:
    """Everything that was read, in order: the last binding of a key is the one in force.

    Attributes:
      swept: Each axis of the sweep that the run is a part of, as one binding of all its values.
    """

    imports: list[str] = dataclasses.field(default_factory=list)
    bindings: list[Binding] = dataclasses.field(default_factory=list)
    swept: list[Binding] = dataclasses.field(default_factory=list)

    def in_force(self) -> dict[Key, Binding]:
        return {binding.key: binding for binding in self.bindings}

    def values(self) -> dict[Key, Any]:
        return {binding.key: binding.value for binding in self.bindings}

    def add(self, binding: Binding) -> None:
        gin.bind_parameter(binding.key, binding.value)
        self.bindings.append(binding)

    def amend(self, values: dict[Key, Any]) -> None:
        """Gives bindings in force other values. They keep their places."""
        for index, binding in enumerate(self.bindings):
            if binding.key in values:
                gin.bind_parameter(binding.key, values[binding.key])
                self.bindings[index] = dataclasses.replace(binding, value=values[binding.key])


def name_of(key: Key) -> str:
    scope, configurable, parameter = key
    if is_macro(key):
        return scope
    return f"{scope}/{internals.short_name(configurable)}.{parameter}".removeprefix("/")


def is_macro(key: Key) -> bool:
    return key[1] == internals.MACRO


def is_within(scope: str, outer: str) -> bool:
    return not outer or f"{scope}/".startswith(f"{outer}/")


def is_users_own(configurable: str) -> bool:
    return not configurable.startswith(("traxel.", "optax.", "gin."))
