"""How an RL trainer's steps are counted and reported."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.rl.experience.experience import Epoch, Pace
from traxel.rl.phases.phase import Phase
from traxel.rl.running.source import RLSource
from traxel.rl.tracking import reports
from traxel.rl.tracking.health import Health
from traxel.rl.tracking.info_curves import InfoCurves
from traxel.rl.tracking.metrics import AVG_RETURN, STEPS_PER_SECOND
from traxel.trainer.callbacks.callback_list import CallbackList
from traxel.trainer.running.stepping import Pretraining, Reporting, Stepping, Trainable
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.settings import Budget
from traxel.trainer.tracking.metrics import DeclaredMetrics, Metric
from traxel.trainer.tracking.stock_metrics import TIMING
from traxel.trainer.tracking.summaries import Summaries
from traxel.trainer.tracking.timing import working_seconds


class _UnreadEpoch(NamedTuple):
    start: int
    end: int
    reports: list[reports.Report]
    timings: dict[str, float]
    check: Callable[[], None] | None


class EpochStepping(Stepping):
    """A train step is one epoch, whose report is read while the device works on the next. Phases come between."""

    def __init__(
        self,
        trainer: Trainable,
        callbacks: CallbackList,
        source: RLSource,
        declared: DeclaredMetrics,
        pace: Pace,
        n_envs: int,
        eval_every_n: int | None,
        info: InfoCurves,
        make_health: Callable[[Summaries], Health],
    ) -> None:
        super().__init__(trainer, callbacks)
        self._source, self._pace, self._n_envs, self._eval_every_n = source, pace, n_envs, eval_every_n
        self._declared, self._info, self._make_health = declared, info, make_health
        self._info_curves = {metric.curve for metric in info.metrics(AVG_RETURN.mode)}
        self._taken: list[Epoch] = []
        self._unread: _UnreadEpoch | None = None
        self._timed_since: float | None = None

    def start(self, reporting: Reporting) -> None:
        super().start(reporting)
        self._taken, self._unread, self._timed_since = [], None, None
        self._health = self._make_health(reporting.summaries)

    @property
    def is_phase_due(self) -> bool:
        return any(phase.is_due for phase in self._source.phases)

    @property
    def pretraining(self) -> Pretraining:
        return next(filter(None, (phase.pretraining for phase in self._source.phases)), Pretraining())

    def run_epoch(self, clock: Clock) -> None:
        """What the trainer's `train_step` does."""
        trainer = self._trainer
        self._taken.append(self._source.experience.run_epoch(trainer.learner, trainer.epoch, clock))
        trainer.learner = self._taken[-1].learner
        self._source.note_statistics()

    def advance(self, clock: Clock) -> None:
        if phase := next((phase for phase in self._source.phases if phase.is_due), None):
            self._take_part(phase, clock)
        else:
            self._take_epoch(clock)

    def _take_part(self, phase: Phase, clock: Clock) -> None:
        self.flush_metrics()  # A phase must not learn from play that was not finite.
        if not phase.pretraining:  # The others are a part of what the next epoch costs.
            self.start_timing()
        self._callbacks.call("on_part_begin", phase)
        self._trainer.learner, points = phase.run_part(self._trainer.learner, clock)
        self._reporting.summaries.log(phase.name, phase.step, points)
        self._callbacks.call("on_part_end", phase)

    def _take_epoch(self, clock: Clock) -> None:
        trainer, callbacks, collector = self._trainer, self._callbacks, self._source.collector
        for phase in self._source.phases:
            trainer.learner = phase.before_epoch(trainer.learner)
        callbacks.call("on_step_begin", trainer.step, among=callbacks.due_at(trainer.step))
        self.start_timing()
        self._train_step(trainer.epoch, clock)
        taken, self._taken = self._taken, []
        if len(taken) != 1:
            raise UsageError(f"{type(trainer).__name__}.train_step must call super().train_step once, and only there.")
        _, n_steps, parts = taken[0]
        self._read_report(is_next_under_way=True)
        timings, check = (collector.take_timings(), collector.deferred_check()) if collector else ({}, None)
        self._unread = _UnreadEpoch(trainer.step, trainer.step + n_steps, parts, timings, check)
        trainer.step += n_steps
        trainer.epoch += 1
        if (chosen := self._reporting.chosen) and chosen & (
            reports.curves(parts[-1], self._declared) | self._info_curves
        ):
            self.flush_metrics()  # The best checkpoint needs this epoch's weights.
        for phase in self._source.phases:
            self._log_of_phase(phase.after_epoch(trainer.step))
        for mode, metrics in self._reporting.totals.points().items():
            self._reporting.log(mode, metrics)
        self._reporting.totals.clear()
        callbacks.call("on_step_end", trainer.step, among=callbacks.due_at(trainer.step))

    def start_timing(self) -> None:
        self._timed_since = self._timed_since or working_seconds()

    def flush_metrics(self, *, ends_run: bool = False) -> None:
        self._read_report(is_next_under_way=False)

    def catch_up(self) -> None:
        self.flush_metrics()

    def final_step(self, budget: Budget) -> int:
        step, epoch, size, ends = self._trainer.step, self._trainer.epoch, self._pace.epoch_size, []
        if budget.steps is not None:
            ends.append(budget.steps + (step - budget.steps) % size)
        if budget.n_epochs is not None:
            usual = step // epoch if self._pace.n_trajectories and epoch else size
            ends.append(step + (budget.n_epochs - epoch) * usual)
        return min(ends)

    def is_evaluation_due(self, ended_epoch: int | None) -> bool:
        return bool(ended_epoch and self._eval_every_n and ended_epoch % self._eval_every_n == 0)

    def _log_of_phase(self, points: Mapping[Metric, Any]) -> None:
        if points:
            self.flush_metrics()  # It blames the environment for what follows from its faults.
        for metric, value in points.items():
            metric.check(value, self._trainer.step, "Try a lower learning rate.")
            self._reporting.log(metric.mode, {metric.tag: float(value)})

    def _read_report(self, is_next_under_way: bool) -> None:
        if self._unread is None:
            return
        (start, step, parts, timings, check), self._unread = self._unread, None
        if check:
            check()
        report, summaries = reports.join(parts), self._reporting.summaries
        reports.check(report, self._declared, start, step, self._n_envs)
        if self._source.dump and report.played:
            self._source.dump.add(report.played, self._pace.round_size // self._n_envs)
        now = working_seconds()
        seconds = now - (self._timed_since or now)
        # An evaluation or a pause that follows is no part of the next epoch.
        is_under_way = is_next_under_way or self._callbacks.hook == "train_step"
        self._timed_since = now if is_under_way else None
        points = reports.scalars(report, self._declared)
        if AVG_RETURN.tag in points.get(AVG_RETURN.mode, ()):
            points[AVG_RETURN.mode] |= self._info.points(
                AVG_RETURN.mode, *reports.info_totals(report), summaries.history
            )
        for mode, scalars in points.items():
            if any((mode, tag) in self._reporting.chosen for tag in scalars):
                self._reporting.log(mode, scalars)
            else:
                summaries.log(mode, step, scalars)
        self._health.note_epoch(step, points)
        if self._source.collector:
            summaries.write_scalar(*STEPS_PER_SECOND.curve, step, (step - start) / seconds)
        for tag, duration in timings.items():
            summaries.write_scalar(TIMING, tag, step, duration)
        self._write_seconds(step, seconds)
