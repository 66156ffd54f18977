"""The parts in which the stock trainers differ from one that only has a `train_step`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from traxel.models.model import Tree
from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.running.stepping import Stepping
from traxel.trainer.schedules.scheduled import ScheduledValue
from traxel.trainer.starting.start import Start, WarmStart
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import Curve
from traxel.trainer.tracking.metrics import Metric


class Source:
    """Where a trainer's data stands. This one has no position: each batch follows from the step and its key."""

    def check_is_resumable(self) -> None:
        """May refuse a run that is to be saved or resumed, before any file is touched."""

    def fingerprints(self) -> Mapping[str, str]:
        """Returns a digest for each set of data, by what messages call it, so that other data is noticed."""
        return {}

    def start(self, start: Start) -> Learner:
        """Puts the data where the checkpoint left it, or at its start. It may fit the learner's statistics to it."""
        return start.learner

    def state(self) -> dict[str, Tree]:
        return {}

    def components(self) -> Mapping[str, Learner]:
        """Returns the networks that the run keeps beside its learner, such as a world model, by name."""
        return {}

    def phase_steps(self) -> dict[str, int]:
        """Returns the counter of each phase: work that moves no step. Its name is that of its curves' folder."""
        return {}

    def logs(self) -> Mapping[str, Log]:
        """Returns the state that is saved bit by bit."""
        return {}

    def add_to(self, checkpoint: Checkpoint) -> Checkpoint:
        """Adds what is no array of its `state`."""
        return checkpoint

    def finish(self, saved_rows: Callable[[str], Iterator[tuple[int, NamedArrays]]]) -> None:
        """May write results, once a run has reached its budget and is saved."""


@dataclasses.dataclass(frozen=True)
class TrainerSpec:
    """What a trainer's `_build_spec` returns.

    Attributes:
      settings: Its own, by the names that users give them.
      defaults: Of the settings that are no arguments of its constructor.
      vital_settings: Those at whose zero nothing is learned, to refuse a budget that outlasts one.
      network_spec: Returns plain data from which the network can be rebuilt. It is called once.
      metrics: Declares those that it works out itself.
      step_metrics: Declares those that its algorithm returns. A subclass's `declared_metrics` take their place.
      eval_curves: What its `measure` returns.
      why_no_evaluation: The error for a call of `evaluate` that has nothing to measure.
      callbacks: Those that its settings stand for.
      default_callbacks: Each runs unless the user, or one before it, has one of its class. They keep no state.
      warm_start: Gives a new run its weights, in place of an `init_checkpoint`.
    """

    stepping: Stepping
    settings: Mapping[str, Any]
    source: Source = dataclasses.field(default_factory=Source)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    vital_settings: Mapping[str, ScheduledValue | None] = dataclasses.field(default_factory=dict)
    network_spec: Callable[[], Mapping[str, Any]] = lambda: {"kind": "custom"}
    metrics: Sequence[Metric] = ()
    step_metrics: Sequence[Metric] = ()
    eval_curves: Sequence[Curve] = ()
    why_no_evaluation: str | None = None
    callbacks: Sequence[TrainingStepCallback] = ()
    default_callbacks: Sequence[TrainingStepCallback] = ()
    warm_start: WarmStart | None = None
