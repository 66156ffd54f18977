"""Finds the settings that differ between a checkpoint and the run that resumes from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_UNSET = "(not set)"


class Change(NamedTuple):
    """A setting that was given a new value when the run resumed at `step`."""

    step: int
    name: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"At step {self.step}, {self.name} changed from {self.old} to {self.new}."


def find_changes(record: Mapping[str, Any], settings: Mapping[str, Any], bindings: Mapping[str, str]) -> list[Change]:
    """Compares gin bindings if both sides have them: they are what the user typed, and they go deeper."""
    if bindings and record["bindings"]:
        old, new = record["bindings"], bindings
    else:
        old, new = ({name: repr(value) for name, value in side.items()} for side in (record["settings"], settings))
    return [
        Change(record["step"], name, old.get(name, _UNSET), new.get(name, _UNSET))
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
