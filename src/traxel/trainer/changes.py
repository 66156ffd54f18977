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
    """Where both sides have gin bindings, they speak for the settings of their names: the user typed them."""
    if not (bindings and record["bindings"]):
        bindings, record = {}, {**record, "bindings": {}}
    bound = {name.rpartition(".")[2] for name in (*bindings, *record["bindings"])}
    old, new = (
        {name: repr(value) for name, value in plain.items() if name not in bound} | dict(typed)
        for plain, typed in [(record["settings"], record["bindings"]), (settings, bindings)]
    )
    return [
        Change(record["step"], name, old.get(name, _UNSET), new.get(name, _UNSET))
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
