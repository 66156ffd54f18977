"""How a trainer's steps are counted and reported."""

import abc
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple, Protocol

from traxel.seeds import KeyData, derive_key
from traxel.trainer.callbacks.callback_list import CallbackList
from traxel.trainer.running.timetable import Timetable, includes
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.settings import Budget
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import Curve
from traxel.trainer.tracking.stock_metrics import COMPILATION_SECONDS, EPOCH_SECONDS, UPDATES_PER_SECOND
from traxel.trainer.tracking.summaries import Summaries
from traxel.trainer.tracking.timing import CompileMeter, working_seconds
from traxel.trainer.tracking.totals import Totals

Points = dict[str, dict[str, float]]
"""One for each curve, by mode and tag."""


class Trainable(Protocol):
    """The public members of `Trainer` that its parts use. They call no other, so overrides are never bypassed."""

    step: int
    epoch: int
    learner: Learner
    random_seed: int
    stop_reason: str | None

    def train_step(self, key: KeyData, clock: Clock) -> Mapping[str, Any] | None: ...

    def train_epoch(self) -> None: ...

    def evaluate(self) -> dict[str, float]: ...

    def save(self) -> None: ...


class Reporting(NamedTuple):
    """Where the metrics of one run's steps go. With `log`, those that are `chosen` may make this step the best."""

    summaries: Summaries
    totals: Totals
    log: Callable[[str, Mapping[str, float]], object]
    chosen: Set[Curve]


class Pretraining(NamedTuple):
    """A phase before step 0, which no budget counts. Schedules run through it, and on from there.

    Attributes:
      n_done, n_planned: Its steps so far, and in all.
    """

    is_under_way: bool = False
    n_done: int = 0
    n_planned: int = 0


class Stepping(abc.ABC):
    """Moves the counters round `train_step`, calls the step hooks, and logs what the steps report."""

    _reporting: Reporting

    def __init__(self, trainer: Trainable, callbacks: CallbackList) -> None:
        self._trainer, self._callbacks = trainer, callbacks
        self.compile_meter = CompileMeter()

    def start(self, reporting: Reporting) -> None:
        """The trainer has opened a run."""
        self._reporting = reporting
        self.compile_meter.pause()

    @property
    def is_in_mid_epoch(self) -> bool:
        return False

    @property
    def is_phase_due(self) -> bool:
        """Whether `advance` will do a part of a phase: work between epochs, which moves no step."""
        return False

    @property
    def pretraining(self) -> Pretraining:
        return Pretraining()

    @abc.abstractmethod
    def advance(self, clock: Clock) -> None:
        """Trains as little as can be saved. It need not wait for the device."""

    @abc.abstractmethod
    def flush_metrics(self, *, ends_run: bool = False) -> None:
        """Waits for the device, logs what is outstanding, and raises if training has gone wrong."""

    def start_timing(self) -> None:  # noqa: B027
        """Work on the next epoch begins now, though `advance` comes later."""

    def catch_up(self) -> None:  # noqa: B027
        """Brings the history up to the present step, if logging lags behind."""

    @abc.abstractmethod
    def final_step(self, budget: Budget) -> int:
        """Returns where the budget will be spent. If epochs vary in length, it is a guess."""

    @abc.abstractmethod
    def is_evaluation_due(self, ended_epoch: int | None) -> bool: ...

    def is_kept(self, step: int) -> bool:
        """Whether the user has named the step, so that it is saved and kept for good."""
        return False

    def _write_seconds(self, step: int, seconds: float) -> None:
        self._reporting.summaries.write_scalar(*EPOCH_SECONDS.curve, step, seconds)
        if compiled := self.compile_meter.take():
            self._reporting.summaries.write_scalar(*COMPILATION_SECONDS.curve, step, compiled)

    def _train_step(self, n_done: int, clock: Clock) -> None:
        key = derive_key(self._trainer.random_seed, "update", n_done)
        metrics = self._callbacks.run("train_step", self._trainer.train_step, key, clock)
        self._reporting.totals.add(self._trainer.step, metrics, self._trainer.learner)


class UpdateStepping(Stepping):
    """A step is one update, and an epoch a fixed number of them.

    Args:
      read_tallies: Returns the metrics that are summed on the device, or raises. It is told if they will be logged.
    """

    def __init__(
        self,
        trainer: Trainable,
        callbacks: CallbackList,
        timetable: Timetable,
        read_tallies: Callable[[bool], Points] = lambda is_due: {"train": {}},
    ) -> None:
        super().__init__(trainer, callbacks)
        self._timetable, self._epoch_length, self._read_tallies = timetable, timetable.eval_frequency, read_tallies
        self._timed_since: tuple[int, float] | None = None

    def start(self, reporting: Reporting) -> None:
        super().start(reporting)
        self._timed_since = None

    @property
    def is_in_mid_epoch(self) -> bool:
        return self._trainer.step % self._epoch_length != 0

    def advance(self, clock: Clock) -> None:
        trainer, callbacks = self._trainer, self._callbacks
        self._timed_since = self._timed_since or (trainer.step, working_seconds())
        trainer.step += 1
        due = callbacks.due_at(trainer.step)
        callbacks.call("on_step_begin", trainer.step, among=due)
        self._train_step(trainer.step - 1, clock)
        if trainer.step % self._epoch_length == 0:
            trainer.epoch += 1
            self.flush_metrics()
            self._reporting.totals.clear()
        callbacks.call("on_step_end", trainer.step, among=due)

    def flush_metrics(self, *, ends_run: bool = False) -> None:
        if self._timed_since is None:
            return
        step, (summaries, totals, log, _) = self._trainer.step, self._reporting
        is_due = ends_run or step % self._epoch_length == 0
        tallied, returned = self._read_tallies(is_due), totals.points()
        if not is_due:
            return
        (start_step, start_time), self._timed_since = self._timed_since, None
        seconds = working_seconds() - start_time
        for mode, metrics in tallied.items():
            log(mode, metrics)
            summaries.write_scalar(mode, UPDATES_PER_SECOND.tag, step, (step - start_step) / seconds)
        self._write_seconds(step, seconds)
        for mode, metrics in returned.items():
            log(mode, metrics)

    def final_step(self, budget: Budget) -> int:
        trainer, ends = self._trainer, [budget.steps]
        if budget.n_epochs is not None:
            ends.append((trainer.step // self._epoch_length + budget.n_epochs - trainer.epoch) * self._epoch_length)
        return min(end for end in ends if end is not None)

    def is_evaluation_due(self, ended_epoch: int | None) -> bool:
        eval_at = self._timetable.eval_at
        return bool(ended_epoch) if eval_at is None else includes(eval_at, self._trainer.step)

    def is_kept(self, step: int) -> bool:
        return includes(self._timetable.checkpoint_at, step)
