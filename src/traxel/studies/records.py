"""What a study keeps in its folder: `study.json`, and a record for each batch of trials."""

import contextlib
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from traxel.errors import LockedError, RunError
from traxel.results.groups import read_json
from traxel.studies.space import Params, Space
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import list_if_possible, storage_at

MAX_TRIALS = 1000
RUNNING, PRUNED, COMPLETE, FAILED = STATES = "running", "pruned", "complete", "failed"
SECONDS_BETWEEN_LOOKS = 1.0

_BATCH = "batch.json"


@dataclasses.dataclass
class Study:
    """What `study.json` holds.

    Attributes:
      search: As `--search` takes it.
      curve, is_high: The score's mode and tag, and whether it is best when high.
      bindings, settings: What all trials share: a config's bindings, or else a trainer's settings as text.
      batch_ends: Each batch holds the trials from the end of the one before it up to its own.
    """

    search: list[str]
    first_seed: int
    n_seeds: int
    n_final_seeds: int
    prune: bool
    curve: list[str]
    is_high: bool
    bindings: dict[str, str]
    settings: dict[str, str]
    batch_ends: list[int]

    @property
    def batches(self) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise([0, *self.batch_ends])]


@dataclasses.dataclass
class Trial:
    """One choice of settings, on all the study's seeds.

    Attributes:
      scores: The interquartile mean over its seeds, at each rung that it has reached.
      step: Where the last of those was taken.
    """

    number: int
    params: Params
    state: str = RUNNING
    scores: list[float] = dataclasses.field(default_factory=list)
    step: int = 0
    error: str | None = None


@dataclasses.dataclass
class Batch:
    """Trials that train together. Only the process that holds its lock writes its record.

    Attributes:
      varying: That of `Programs` at the start of the next rung, which the runs need to resume exactly.
    """

    trials: list[Trial]
    varying: dict[int, list[int]]

    @property
    def running(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == RUNNING]


def ranked(trials: list[Trial], is_high: bool) -> list[Trial]:
    """Returns those with a score, the best first. Scores of different rungs do not compare, so the later one wins."""
    scored = [trial for trial in trials if trial.scores and trial.state != FAILED]
    return sorted(scored, key=lambda trial: (-len(trial.scores), trial.scores[-1] * (-1 if is_high else 1)))


def read_study(folder: Path) -> Study | None:
    if layout.STUDY not in list_if_possible(folder):
        return None
    return read_json(folder, layout.STUDY, _checked_study, "Restore it from a backup, or choose a new output_dir.")


def write_study(folder: Path, study: Study) -> None:
    write_file(folder, layout.STUDY, json.dumps(dataclasses.asdict(study), indent=2).encode())


def batch_folder(folder: Path, numbers: range) -> Path:
    return folder / "batches" / str(numbers.start)


def read_batches(folder: Path, study: Study, space: Space) -> dict[range, Batch]:
    """Returns those that have begun."""

    def read(numbers: range) -> Batch:
        fix = f"Restore it, or delete it with trials/{numbers.start} to trials/{numbers[-1]}."
        return read_json(batch_folder(folder, numbers), _BATCH, lambda data: _checked_batch(data, numbers, space), fix)

    return {each: read(each) for each in study.batches if _BATCH in storage_at(batch_folder(folder, each)).list("")}


def write_batch(folder: Path, numbers: range, batch: Batch) -> None:
    write_file(batch_folder(folder, numbers), _BATCH, json.dumps(dataclasses.asdict(batch)).encode())


def write_file(folder: Path, name: str, data: bytes) -> None:
    """It is replaced whole, and not at all if nothing has changed."""
    storage = storage_at(folder)
    try:
        if name not in storage.list("") or storage.read(name) != data:
            storage.write(name, data)
    except OSError as error:
        raise RunError(f"Cannot write {storage.locate(name)}: {error.strerror}. Fix that, then go on.") from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for the folder's lock."""
    while True:
        with locked_if_free(folder) as is_held:
            if is_held:
                yield
                return
        time.sleep(SECONDS_BETWEEN_LOOKS)


@contextlib.contextmanager
def locked_if_free(folder: Path) -> Iterator[bool]:
    storage = storage_at(folder)  # The lock lasts no longer than this does.
    with contextlib.ExitStack() as cleanup:
        release = None
        with contextlib.suppress(LockedError):
            release = cleanup.callback(storage.lock())
        yield release is not None


def _checked_study(data: Any) -> Study:
    """The file may come from anyone."""
    study = _filled(Study, data)
    counts, ends = [study.first_seed + 1, study.n_seeds, study.n_final_seeds], study.batch_ends
    if not (_all_of(int, counts) and _all_of(int, ends) and min(counts) > 0 and 0 < max(ends, default=0) <= MAX_TRIALS):
        raise ValueError(f"its seeds must be whole numbers, and its trials from 1 to {MAX_TRIALS:,}")
    texts = study.search, study.curve, list(study.bindings.values()), list(study.settings.values())
    if not (all(study.batches) and all(_all_of(str, each) for each in texts) and len(study.curve) == 2):
        raise ValueError("its batches must follow one another, and its search, curve and settings must be text")
    return study


def _checked_batch(data: Any, numbers: range, space: Space) -> Batch:
    stored = _filled(Batch, data)
    trials = [_filled(Trial, trial) for trial in stored.trials]
    if [trial.number for trial in trials] != list(numbers):
        raise ValueError(f"it must hold the trials {numbers.start} to {numbers[-1]}")
    for trial in trials:
        is_scored = _all_of(float, trial.scores) and all(map(math.isfinite, trial.scores))
        if not (trial.state in STATES and is_scored and all(each.holds(trial.params.get(each.name)) for each in space)):
            raise ValueError(f"trial {trial.number} is not one of this study")
    if not all(_all_of(int, places) for places in stored.varying.values()):
        raise ValueError("varying must hold lists of whole numbers")
    return Batch(trials, {int(size): places for size, places in stored.varying.items()})


def _filled(kind: Any, data: Any) -> Any:
    """Checks the outermost type of each field."""
    types: dict[str, Any] = {
        field.name: getattr(field.type, "__origin__", field.type) for field in dataclasses.fields(kind)
    }
    if not (isinstance(data, dict) and all(name in data and isinstance(data[name], types[name]) for name in types)):
        raise ValueError(f"a {kind.__name__.lower()} must hold {', '.join(types)}")
    return kind(**{name: data[name] for name in types})


def _all_of(kind: type, items: Any) -> bool:
    return isinstance(items, list) and all(type(item) is kind for item in items)
