"""Trains one batch of trials by successive halving (Jamieson and Talwalkar, 2016)."""

import contextlib
import logging
import math
from collections.abc import Callable

from traxel.errors import LockedError, NonFiniteError, TraxelError, UsageError
from traxel.groups.members import Maker, Member, quietly
from traxel.groups.runner import Runner
from traxel.results.statistics import interquartile_mean
from traxel.rl.vmapped_runs import Programs
from traxel.secrets import redact_text
from traxel.studies.records import COMPLETE, FAILED, PRUNED, RUNNING, Batch, Study, Trial, ranked
from traxel.studies.space import Space, point_of
from traxel.trainer.tracking.curves import name_of

logger = logging.getLogger(__name__)

_RUNGS = (0.25, 0.5, 1)  # As shares of the budget.


class Halving:
    """At each rung the better half goes on. So all batches have as many runs, and need the same programs."""

    def __init__(self, maker: Maker, study: Study, space: Space, batch: Batch) -> None:
        self._maker, self._study, self._space, self._batch = maker, study, space, batch
        self._curve = study.curve[0], study.curve[1]
        seeds = range(study.first_seed, study.first_seed + study.n_seeds)
        self._runs = {f"trials/{trial.number}/seed_{seed}": (trial, seed) for trial in batch.trials for seed in seeds}
        self._points: dict[str, tuple[int, float]] = {}

    def run(self, programs: Programs, save: Callable[[], None]) -> None:
        """Calls `save` whenever the batch's record has changed."""
        batch, rungs = self._batch, _RUNGS if self._study.prune else (1,)
        programs.varying = batch.varying
        with Runner(self._open, self._note_score, self._give_up, programs, self._maker.seeds_share_a_trace) as runner:
            while trials := batch.running:
                share = rungs[min(len(trials[0].scores), len(rungs) - 1)]
                numbers = ", ".join(str(trial.number) for trial in trials)
                logger.info(
                    "Training trial%s %s to %.0f%% of the budget.", "s" * (len(trials) > 1), numbers, 100 * share
                )
                with quietly(logging.WARNING):
                    runner.train(list(map(self._names_of, trials)), share)
                self._judge(is_last=share == 1)
                save()
                for trial in trials:
                    self._report(trial)

    def _names_of(self, trial: Trial) -> list[str]:
        return [name for name, (owner, _) in self._runs.items() if owner is trial]

    def _open(self, name: str) -> Member | None:
        trial, seed = self._runs[name]
        if trial.state == FAILED:
            return None
        try:
            with contextlib.ExitStack() as cleanup:
                member = cleanup.enter_context(self._maker.make(name, point_of(self._space, trial.params), seed))
                member.train_loop().check_budget()
                cleanup.pop_all()
        except LockedError:
            raise
        except UsageError as error:
            self._give_up(name, error)
            return None
        return member

    def _note_score(self, name: str, member: Member) -> None:
        try:
            point = member.train_loop().score(self._curve)
            if not (point and math.isfinite(point[1])):
                fix = "" if point else " Log it more often, or turn pruning off."
                raise NonFiniteError(f"It has no finite {name_of(self._curve)} at step {member.trainer.step:,}.{fix}")
            self._points[name] = point
        except NonFiniteError as error:
            self._give_up(name, error)

    def _give_up(self, name: str, error: TraxelError) -> None:
        """Settings that fail on one seed are not ones to recommend."""
        trial, _ = self._runs[name]
        trial.state, trial.error = FAILED, trial.error or redact_text(str(error))

    def _judge(self, is_last: bool) -> None:
        for trial in self._batch.running:
            steps, values = zip(*(self._points[name] for name in self._names_of(trial)), strict=True)
            trial.scores.append(float(interquartile_mean(values).value))
            trial.step = max(steps)
        # A failed trial counts as one of the worse half.
        n_kept = math.ceil(len(self._batch.trials) / 2 ** max((len(t.scores) for t in self._batch.running), default=0))
        for rank, trial in enumerate(ranked(self._batch.running, self._study.is_high)):
            trial.state = COMPLETE if is_last else RUNNING if rank < n_kept else PRUNED

    def _report(self, trial: Trial) -> None:
        settings = ", ".join(choice.binding for choice in point_of(self._space, trial.params))
        if trial.state == FAILED:
            logger.warning("Trial %d has failed, with %s: %s", trial.number, settings, trial.error)
        elif trial.state != RUNNING:
            outcome = f"{trial.scores[-1]:.4g} at step {trial.step:,}"
            logger.info("Trial %d is %s: %s, with %s", trial.number, trial.state, outcome, settings)
