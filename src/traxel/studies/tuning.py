"""Takes a study to its end, beside any other processes that work on it, whichever front end builds its runs."""

import functools
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traxel.errors import RunError, UsageError, import_extra
from traxel.groups.grid import Point
from traxel.groups.members import Maker, Member, quietly
from traxel.groups.training import GroupTraining
from traxel.results.groups import STUDY_RESULT, read_group
from traxel.results.statistics import as_record, interquartile_mean
from traxel.results.tables import as_json
from traxel.rl.vmapped_runs import Programs
from traxel.studies import records, reports, sampling
from traxel.studies.halving import Halving
from traxel.studies.opening import StudySettings, open_study
from traxel.studies.records import COMPLETE, Batch, Study, Trial
from traxel.studies.space import Space, point_of
from traxel.trainer import Trainer
from traxel.trainer.distributed import hosts
from traxel.trainer.tracking.curves import name_of

logger = logging.getLogger(__name__)


class Tuning:
    """A process takes any batch that is unfinished and unlocked, so one that is killed leaves its batch to the others.

    `bindings` are what all trials share, if a config describes them.
    """

    def __init__(
        self, maker: Maker, folder: Path, space: Space, settings: StudySettings, bindings: Mapping[str, str]
    ) -> None:
        space = sorted(space, key=lambda dimension: dimension.name)  # The order of the flags makes no other study.
        self._maker, self._folder, self._space = maker, folder, space
        self._open = functools.partial(open_study, maker, folder, space, settings, bindings)
        self._programs = Programs()

    def run(self) -> dict[str, Any]:
        """Returns what `best.json` holds."""
        for module in ("optuna", "matplotlib"):
            import_extra(module, "tune", "Tuning")
        if hosts.count() > 1:
            raise UsageError("A study does not spread a run over hosts. Start it once on each, with the same folder.")
        with records.locked(self._folder):
            study = self._open()
            self._on_begun()
            records.write_study(self._folder, study)
        while True:
            self._train_batches()
            with records.locked(self._folder):
                study, batches = self._read()
                if not _unfinished(study, batches):  # Another process may have added trials.
                    return self._conclude(study, _trials_in(batches))

    def _on_begun(self) -> None:
        """The study has been accepted, so the folder may be written to."""

    def _on_best(self, trial: Trial) -> None:
        """Every trial has ended."""

    def _read(self) -> tuple[Study, dict[range, Batch]]:
        if (study := records.read_study(self._folder)) is None:
            raise RunError(
                f"{self._folder} was moved or deleted during the study. If it was moved, give its new place."
            )
        return study, records.read_batches(self._folder, study, self._space)

    def _train_batches(self) -> None:
        is_waiting = False
        while unfinished := _unfinished(*self._read()):
            if any(map(self._try_batch, unfinished)):
                is_waiting = False
                with records.locked(self._folder):
                    study, batches = self._read()
                    reports.write_table(self._folder, study, self._space, _trials_in(batches))
                continue
            if not is_waiting:
                logger.info("Waiting for the trials that other processes are training.")
            is_waiting = True
            time.sleep(records.SECONDS_BETWEEN_LOOKS)

    def _try_batch(self, numbers: range) -> bool:
        """Returns whether it was free."""
        with records.locked_if_free(records.batch_folder(self._folder, numbers)) as is_held:
            if not is_held:
                return False
            with records.locked(self._folder):  # Two processes that proposed at once might choose alike.
                study, batches = self._read()
                batch = batches.get(numbers) or self._propose(study, batches, numbers)
                (save := functools.partial(records.write_batch, self._folder, numbers, batch))()
            Halving(self._maker, study, self._space, batch).run(self._programs, save)
        return True

    def _propose(self, study: Study, batches: dict[range, Batch], numbers: range) -> Batch:
        trials, varying = _trials_in(batches), dict[int, list[int]]()
        for number in numbers:
            trials.append(Trial(number, sampling.propose(self._space, trials, number, study.first_seed, study.is_high)))
        for batch in batches.values():
            varying |= {size: sorted({*places, *varying.get(size, ())}) for size, places in batch.varying.items()}
        return Batch(trials[-len(numbers) :], varying)

    def _conclude(self, study: Study, trials: list[Trial]) -> dict[str, Any]:
        """The best of many noisy scores is too good, so the settings are scored again on seeds that had no say."""
        folder, space = self._folder, self._space
        reports.write_table(folder, study, space, trials)
        if not (complete := [trial for trial in records.ranked(trials, study.is_high) if trial.state == COMPLETE]):
            error = next(trial.error for trial in trials if trial.error)
            raise RunError(f"No trial has reached its budget; {folder / reports.TABLE} says why. The first: {error}")
        best, importances = complete[0], sampling.importances(space, trials, study.is_high)
        reports.write_picture(folder, study, space, trials, importances)
        self._on_best(best)
        logger.info("Training the settings of trial %d, the best, on %d fresh seeds.", best.number, study.n_final_seeds)
        final = _FinalGroup(self._maker, folder, f"final/trial_{best.number}", point_of(space, best.params), study)
        scores = final.train()
        result: dict[str, Any] = {
            "trial": best.number,
            "settings": {choice.name: choice.value for choice in point_of(space, best.params)},
            "metric": name_of((study.curve[0], study.curve[1])),
            "best_is": "highest" if study.is_high else "lowest",
            "search_score": best.scores[-1],
            "fresh_score": {"n_runs": len(scores), **as_record(interquartile_mean(scores))},
            "n_failed_seeds": study.n_final_seeds - len(scores),
            "group": final.name,
            "importances": importances,
        }
        plain = result | {"settings": {name: reports.as_plain(value) for name, value in result["settings"].items()}}
        records.write_file(folder, STUDY_RESULT, as_json(plain, indent=2).encode())
        return result


class _FinalGroup(GroupTraining):
    """An ordinary group, of one point, in the folder `name` inside the study's."""

    def __init__(self, maker: Maker, folder: Path, name: str, point: Point, study: Study) -> None:
        self.name, self._curve, self._scores = name, study.curve, list[float]()
        self._has_ended = False
        first_seed, inner = study.first_seed + study.n_seeds, _AtPoint(maker, name, point)
        super().__init__(inner, folder / name, read_group(folder / name), first_seed, study.n_final_seeds, [], [])

    def train(self) -> list[float]:
        """Returns the scores of the seeds that have one. A seed that fails is a finding, and no reason to stop."""
        try:
            with quietly(logging.WARNING):
                self.run()
        except RunError:
            if not (self._has_ended and self._scores):
                raise
        if not self._scores:
            raise RunError(f"The best settings have no finite score on any fresh seed. See the runs in {self._folder}.")
        return self._scores

    def _on_ended(self, name: str, trainer: Trainer) -> None:
        if (point := trainer.history.latest(*self._curve)) and math.isfinite(point[1]):
            self._scores.append(point[1])

    def _on_all_ended(self) -> None:
        self._has_ended = True


class _AtPoint:
    def __init__(self, maker: Maker, folder: str, point: Point) -> None:
        self._maker, self._folder, self._point = maker, folder, point
        self.seeds_share_a_trace = maker.seeds_share_a_trace

    def make(self, name: str, point: Point, seed: int) -> Member:
        return self._maker.make(f"{self._folder}/{name}", self._point, seed)


def _unfinished(study: Study, batches: dict[range, Batch]) -> list[range]:
    return [numbers for numbers in study.batches if numbers not in batches or batches[numbers].running]


def _trials_in(batches: dict[range, Batch]) -> list[Trial]:
    return [trial for batch in batches.values() for trial in batch.trials]
