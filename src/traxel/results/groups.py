"""A folder of runs that differ in their seeds or in swept settings, and what they show together."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from traxel.errors import UsageError
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage, storage_at

MANIFEST = "group.json"
MAX_RUNS = 1000
_MAX_MANIFEST_BYTES = 4 << 20
_MEMBER = re.compile(r"(?:(?!\.\.?/)[\w.,=+-]+/)?seed_[0-9]+")
_N_RESAMPLES = 2000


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
    storage = storage_at(folder)
    try:
        is_group = MANIFEST in storage.list("")
    except OSError:
        return None  # Whoever opens the folder as a run says why that fails.
    if not is_group:
        return None
    try:
        if not (folder / MANIFEST).is_file() or (folder / MANIFEST).stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError(f"it must be a file of at most {_MAX_MANIFEST_BYTES >> 20} MiB")
        return _checked(json.loads(storage.read(MANIFEST)))
    except OSError as error:
        raise UsageError(f"Cannot read {storage.locate(MANIFEST)}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{storage.locate(MANIFEST)} is damaged: {error}. Delete it, and give --n_seeds and --sweep again."
        ) from error


def has_begun(folder: Path, member: str) -> bool:
    """Whether a run of the group in `folder` has curves or checkpoints."""
    return bool({"train", layout.RECORD, layout.KEPT} & set(storage_at(folder).list(member)))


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


class Estimate(NamedTuple):
    iqm: Any
    low: Any
    high: Any


def interquartile_mean(scores: Sequence[Any]) -> Estimate:
    """The mean of the middle half of the runs, along the first axis, with its 95% percentile bootstrap interval."""
    values = np.asarray(scores, float)
    n_cut = len(values) // 4

    def of_middle(sample: Any) -> Any:
        return np.sort(sample, axis=0)[n_cut : len(values) - n_cut].mean(axis=0)

    draws = np.random.default_rng(0).integers(len(values), size=(_N_RESAMPLES, len(values)))
    return Estimate(of_middle(values), *np.percentile([of_middle(values[draw]) for draw in draws], [2.5, 97.5], axis=0))


def joined_curves(
    curves: Sequence[Sequence[tuple[int, float]]], most_points: int | None = None
) -> list[tuple[Any, ...]]:
    """Gives the interquartile mean and its interval at each step, over the runs that have got there."""
    if len(curves) == 1:
        return list(curves[0])
    steps = np.unique([step for points in curves for step, _ in points])
    if most_points and len(steps) > most_points:
        steps = steps[np.linspace(0, len(steps) - 1, most_points).astype(int)]
    values = np.array([np.interp(steps, x, y, np.nan, np.nan) for x, y in map(np.transpose, curves)])
    rows: list[tuple[Any, ...]] = []
    for has_value in np.unique(np.isfinite(values).T, axis=0):
        columns = (has_value == np.isfinite(values).T).all(axis=1)
        if has_value.any():
            rows += zip(
                steps[columns].tolist(),
                *(part.tolist() for part in interquartile_mean(values[has_value][:, columns])),
                strict=True,
            )
    return sorted(rows)


def estimates_by_point(group: Group, scores: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, dict[str, Any]]]:
    """Takes some runs' metrics, by folder. Gives `n_runs` and an `Estimate`'s fields for each point and metric."""
    estimates: dict[str, dict[str, dict[str, Any]]] = {}
    for point, names in group.members.items():
        runs = [scores[name] for name in names if name in scores]
        estimates[point] = {}
        for metric in dict.fromkeys(metric for run in runs for metric in run):
            values = [run[metric] for run in runs if metric in run]
            estimate = dict(zip(Estimate._fields, map(float, interquartile_mean(values)), strict=True))
            estimates[point][metric] = {"n_runs": len(values), **estimate}
    return estimates
