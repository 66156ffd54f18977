"""A folder of runs that differ in their seeds or in swept settings, and what they show together."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from traxel.errors import UsageError
from traxel.results.statistics import as_record, interquartile_mean
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage, list_if_possible, storage_at

MANIFEST = "group.json"
STUDY_RESULT = "best.json"
MAX_RUNS = 1000
_MAX_MANIFEST_BYTES = 4 << 20
_MEMBER = re.compile(r"(?:(?!\.\.?/)[\w.,=+-]+/)?seed_[0-9]+")
_FINAL_GROUP = re.compile(r"final/trial_[0-9]+")

Parsed = TypeVar("Parsed")


class Group(NamedTuple):
    """What `group.json` holds.

    Attributes:
      sweeps: As they were given to `--sweep`.
      members: For each point of the grid, by its name, the folders of its runs inside the group's.
    """

    first_seed: int
    n_seeds: int
    sweeps: list[str]
    members: dict[str, list[str]]

    def write(self, storage: Storage) -> None:
        try:
            storage.write(MANIFEST, json.dumps(self._asdict(), indent=2).encode())
        except OSError as error:
            raise UsageError(f"Cannot write {storage.locate(MANIFEST)}: {error.strerror}.") from error

    def folders(self) -> list[str]:
        return [folder for folders in self.members.values() for folder in folders]


def read_group(folder: Path) -> Group | None:
    """A study's folder is neither a run nor a group, and is refused."""
    names = list_if_possible(folder)
    if layout.STUDY in names:
        raise UsageError(
            f"{folder} holds a study, which `traxel tune` goes on with. Its runs are in trials/ and final/. "
            "Give one of those, or another folder."
        )
    if MANIFEST not in names:
        return None
    return read_json(folder, MANIFEST, _checked, "Delete it, and give --n_seeds and --sweep again.")


def final_group(folder: Path) -> Path | None:
    """For a study, returns the group that has trained its best settings on fresh seeds."""
    names = list_if_possible(folder)
    if layout.STUDY not in names:
        return None
    if STUDY_RESULT not in names:
        raise UsageError(f"The study in {folder} has not ended. Let `traxel tune` finish, or give runs in its trials/.")

    def checked(stored: Any) -> Path:
        if not (isinstance(stored, dict) and _FINAL_GROUP.fullmatch(str(stored.get("group")))):
            raise ValueError("group must name a folder in final/")
        return folder / stored["group"]

    return read_json(folder, STUDY_RESULT, checked, "Delete it, and give `traxel tune` the folder again.")


def read_json(folder: Path, name: str, checked: Callable[[Any], Parsed], fix: str) -> Parsed:
    """`checked` raises a ValueError that says what is wrong."""
    storage = storage_at(folder)
    try:
        if not (folder / name).is_file() or (folder / name).stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError(f"it must be a file of at most {_MAX_MANIFEST_BYTES >> 20} MiB")
        return checked(json.loads(storage.read(name)))
    except OSError as error:
        raise UsageError(f"Cannot read {storage.locate(name)}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{storage.locate(name)} is damaged: {error}. {fix}") from error


def has_begun(folder: Path, member: str) -> bool:
    """Whether a run of the group in `folder` has curves or checkpoints."""
    return bool({"train", layout.RECORD, layout.KEPT} & set(storage_at(folder).list(member)))


def seeds_in(folder: Path) -> list[Path]:
    """The runs of a group's point, or of a study's trial."""
    with contextlib.suppress(OSError):
        if not has_begun(folder, ""):
            names = storage_at(folder).list("")
            return [folder / name for name in names if _MEMBER.fullmatch(name) and has_begun(folder, name)]
    return []


def _checked(stored: Any) -> Group:
    """The file may come from anyone, and its names are joined to the group's path."""
    if not isinstance(stored, dict) or not set(Group._fields) <= stored.keys():
        raise ValueError(f"it must hold {', '.join(Group._fields)}")
    group = Group(*(stored[name] for name in Group._fields))
    if not (type(group.first_seed) is type(group.n_seeds) is int and group.first_seed >= 0 and group.n_seeds > 0):
        raise ValueError("first_seed and n_seeds must be whole numbers")
    if not isinstance(group.members, dict) or not all(map(_is_texts, [group.sweeps, *group.members.values()])):
        raise ValueError("sweeps, and the members of each point, must be lists of text")
    if not 0 < len(group.folders()) <= MAX_RUNS:
        raise ValueError(f"it must list from 1 to {MAX_RUNS:,} runs")
    for name in group.folders():
        if not _MEMBER.fullmatch(name):
            raise ValueError(f"{name!r:.200} is not the folder of a run inside the group's")
    return group


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def estimates_by_point(group: Group, scores: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, dict[str, Any]]]:
    """Takes some runs' metrics, by folder. Gives `n_runs`, `iqm`, `low` and `high` for each point and metric."""
    estimates: dict[str, dict[str, dict[str, Any]]] = {}
    for point, names in group.members.items():
        runs = [scores[name] for name in names if name in scores]
        estimates[point] = {}
        for metric in dict.fromkeys(metric for run in runs for metric in run):
            values = [run[metric] for run in runs if metric in run]
            estimates[point][metric] = {"n_runs": len(values), **as_record(interquartile_mean(values))}
    return estimates
