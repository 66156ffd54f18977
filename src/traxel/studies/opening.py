"""Begins a study, or checks that a command fits the one in its folder."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.groups.members import Maker
from traxel.groups.training import refuse_secrets
from traxel.results.groups import MANIFEST, MAX_RUNS
from traxel.seeds import draw_seed
from traxel.settings import checks
from traxel.studies import records, sampling
from traxel.studies.records import MAX_TRIALS, Batch, Study, Trial
from traxel.studies.space import Space, check_space, point_of
from traxel.trainer.starting.changes import BESIDE_TRAINING, without_trackers
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import storage_at
from traxel.trainer.tracking.curves import Curve, choose_score, name_of

BATCH_SIZE = 6
_N_TRIALS, _N_SEEDS, _N_FINAL_SEEDS = 30, 3, 5
_MAX_SEEDS = MAX_RUNS // BATCH_SIZE
_SCRATCH_RUN = ".check"


@dataclasses.dataclass(frozen=True)
class StudySettings(checks.Settings):
    """Each that is None takes the folder's own, or else its default."""

    n_trials: checks.OptionalCount = None
    n_seeds: checks.OptionalCount = None
    n_final_seeds: checks.OptionalCount = None
    prune: checks.OptionalFlag = None
    highest: checks.OptionalText = None
    lowest: checks.OptionalText = None
    random_seed: checks.OptionalNatural = None


class _Tried(NamedTuple):
    curves: list[Curve]
    settings: dict[str, str]


def open_study(maker: Maker, folder: Path, space: Space, given: StudySettings, bindings: Mapping[str, str]) -> Study:
    """Returns what `study.json` should hold, or refuses. The caller has the folder's lock."""
    stored = records.read_study(folder)
    if stored is None and {layout.RECORD, layout.KEPT, MANIFEST} & set(storage_at(folder).list("")):
        raise UsageError(f"{folder} holds a run or a group. Give a study an output_dir of its own.")
    check_space(space)
    refuse_secrets([dimension.choices for dimension in space])
    batch_ends = _batch_ends(stored.batch_ends if stored else [], given.n_trials, space)

    def chosen(name: str, value: Any, default: Any) -> Any:
        return getattr(stored, name, default) if value is None else value

    first_seed = chosen("first_seed", given.random_seed, draw_seed())
    n_seeds = chosen("n_seeds", given.n_seeds, _N_SEEDS)
    n_final_seeds = chosen("n_final_seeds", given.n_final_seeds, _N_FINAL_SEEDS)
    if max(n_seeds, n_final_seeds) > _MAX_SEEDS:
        raise UsageError(f"n_seeds and n_final_seeds may each be at most {_MAX_SEEDS}. Lower them.")
    search, first_trials = list(map(str, space)), list[Trial]()
    if stored:
        _refuse_changes(folder, stored, dataclasses.replace(stored, search=search, first_seed=first_seed))
        first_trials = records.read_batches(folder, stored, space).get(stored.batches[0], Batch([], {})).trials
    tried = _try_a_run(maker, folder, space, first_trials, first_seed)
    if stored and not (given.highest or given.lowest):
        curve, is_high = stored.curve, stored.is_high
    else:
        found, is_high = choose_score(given.highest, given.lowest, tried.curves)
        curve = list(found)
    study = Study(
        search=search,
        first_seed=first_seed,
        n_seeds=n_seeds,
        n_final_seeds=n_final_seeds,
        prune=chosen("prune", given.prune, True),
        curve=curve,
        is_high=is_high,
        bindings=_of_training(without_trackers(bindings)[0]),
        settings={} if bindings else _of_training(tried.settings),
        batch_ends=batch_ends,
    )
    if stored:
        _refuse_changes(folder, stored, study)
    return study


def _batch_ends(stored: list[int], n_trials: int | None, space: Space) -> list[int]:
    """Batches that the folder has stay as they are."""
    n_stored, size = max(stored, default=0), math.prod(dimension.size for dimension in space)
    n_trials = n_trials or n_stored or int(min(_N_TRIALS, size))
    if n_trials < n_stored:
        raise UsageError(f"n_trials is {n_trials}, but the study has {n_stored}. Give that many or more.")
    if n_trials > min(size, MAX_TRIALS):
        limit = f"a study holds at most {MAX_TRIALS:,}" if size > MAX_TRIALS else f"the search has {size} combinations"
        raise UsageError(f"n_trials is {n_trials:,}, but {limit}. Lower it.")
    return [*stored, *(min(first + BATCH_SIZE, n_trials) for first in range(n_stored, n_trials, BATCH_SIZE))]


def _try_a_run(maker: Maker, folder: Path, space: Space, first_trials: list[Trial], seed: int) -> _Tried:
    """A mistake that all trials share must end the command, and not be recorded as their failure."""
    trials, errors = list(first_trials), []
    try:
        for number in range(int(min(BATCH_SIZE, math.prod(dimension.size for dimension in space)))):
            if number == len(trials):
                trials.append(Trial(number, sampling.propose(space, trials, number, seed, is_high=True)))
            try:
                with contextlib.ExitStack() as cleanup:
                    member = maker.make(_SCRATCH_RUN, point_of(space, trials[number].params), seed)
                    cleanup.callback(member.discard)
                    member.train_loop().check_budget()
                    settings = member.trainer.settings | dataclasses.asdict(member.budget)
                    if not settings["should_save_checkpoints"]:
                        raise UsageError("Trials go on from their checkpoints. Leave should_save_checkpoints on.")
                    return _Tried(list(member.trainer.eval_curves), {name: repr(settings[name]) for name in settings})
            except UsageError as error:
                errors.append(error)
        raise errors[0]
    finally:
        with contextlib.suppress(OSError):
            storage_at(folder).delete(_SCRATCH_RUN)


def _of_training(texts: Mapping[str, str]) -> dict[str, str]:
    return {
        name: text for name, text in texts.items() if name.rpartition(".")[2] not in {*BESIDE_TRAINING, "random_seed"}
    }


def _refuse_changes(folder: Path, stored: Study, study: Study) -> None:
    """Its trials would no longer compare with one another."""

    def texts(side: Study) -> dict[str, str]:
        own = {name: repr(getattr(side, name)) for name in ("n_seeds", "prune")}
        own["the score"] = f"the {'highest' if side.is_high else 'lowest'} {name_of((side.curve[0], side.curve[1]))}"
        # A later release may have more settings.
        shared = {name: side.settings[name] for name in stored.settings.keys() & study.settings.keys()}
        return {
            "the search": "; ".join(side.search),
            "random_seed": str(side.first_seed),
            **own,
            **side.bindings,
            **shared,
        }

    old, new = texts(stored), texts(study)
    changes = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    if changes:
        listed = "".join(
            f"\n  {name} was {old.get(name, 'not set')}, and is {new.get(name, 'not set')}" for name in changes
        )
        raise UsageError(
            f"The trials in {folder} would not compare with new ones, so nothing was changed:{listed}\n"
            "Go back to the study's own settings, or choose a new output_dir."
        )
    if study.n_final_seeds < stored.n_final_seeds:
        raise UsageError(f"n_final_seeds was {stored.n_final_seeds} in {folder}. Give that many or more.")
