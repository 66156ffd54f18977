"""A folder of runs that differ in their seeds or in swept settings, and what they show together."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from traxel.errors import UsageError
from traxel.trainer.checkpoints.storage import Storage, storage_at

MANIFEST = "group.json"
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
        return Group(**json.loads(storage.read(MANIFEST))) if MANIFEST in storage.list("") else None
    except OSError:
        return None  # Whoever opens the folder as a run says why that fails.
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{storage.locate(MANIFEST)} is damaged. Delete it, and give --n_seeds and --sweep again."
        ) from error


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
