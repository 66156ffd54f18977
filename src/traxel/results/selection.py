"""Sorts the folders that a user names into the sets of runs that a plot or a comparison sets side by side."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from traxel.errors import UsageError
from traxel.results.curves import RunCurves, load_run
from traxel.results.groups import final_group, has_begun, read_group, seeds_in
from traxel.secrets import redact_text
from traxel.settings import checks
from traxel.settings.checks import PathLike

_SWEPT_ENVIRONMENT = re.compile(r"(\w+\.)*(env_name|env|train_env)=.*")

Labelled = dict[str, dict[str, RunCurves]]
"""For each label, its runs by their folders."""


def load_labelled(runs: PathLike | Sequence[PathLike], labels: str | Sequence[str]) -> Labelled:
    """A group gives a label to each point of its grid, and a study stands for its final group."""
    places, names = checks.tuple_of(checks.path_or_url)("runs", runs), checks.tuple_of(checks.text)("labels", labels)
    if not places:
        raise UsageError("runs is empty. Give the folder of a run, a group or a study.")
    if names and len(names) != len(places):
        raise UsageError(
            f"There are {len(places)} folders and {len(names)} labels. Give a label for each folder, in their order; "
            "folders with the same label count as seeds of one thing."
        )
    labelled: Labelled = {}
    seen: dict[tuple[str, object], Path] = {}
    for place, name in zip(places, names or [redact_text(str(place)) for place in places], strict=True):
        if not (members := list(_members(final_group(place) or place))):
            raise UsageError(f"No run in {place} has begun. Leave it out, or let it train.")
        for point, folder in members:
            label = f"{name} {point}" if point else name
            if seen.setdefault((label, folder.resolve()), folder) is folder:  # A run that is named twice counts once.
                labelled.setdefault(label, {})[redact_text(str(folder))] = load_run(folder)
    return labelled


def _members(place: Path) -> Iterator[tuple[str, Path]]:
    """Points that differ only in their environments share a name, since each environment is shown apart."""
    if (group := read_group(place)) is None:
        yield from (("", run) for run in seeds_in(place) or [place])
        return
    for point, names in group.members.items():
        rest = ",".join(part for part in point.split(",") if not _SWEPT_ENVIRONMENT.fullmatch(part))
        yield from ((rest, place / name) for name in names if has_begun(place, name))


def environments_of(labelled: Labelled) -> list[str]:
    return list(dict.fromkeys(run.environment for runs in labelled.values() for run in runs.values()))
