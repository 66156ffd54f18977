"""What a trainer asks of a source of experience."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from traxel.models.model import Tree
from traxel.rl.collectors.compiled import FusedEpoch
from traxel.rl.tracking.reports import Report
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner


class Pace(NamedTuple):
    """How an epoch divides into rounds, each of which collects and then learns.

    Attributes:
      round_size: The environment steps in a round, summed over all environments.
      n_rounds: The rounds in an epoch.
      n_trajectories: If set, an epoch collects rounds until this many episodes have ended, and then learns once.
    """

    round_size: int
    n_rounds: int = 1
    n_trajectories: int | None = None

    @property
    def epoch_size(self) -> int:
        """The environment steps in an epoch."""
        return self.round_size * self.n_rounds


class Epoch(NamedTuple):
    learner: Learner
    n_steps: int
    reports: list[Report]


class FusedCall(NamedTuple):
    epoch: FusedEpoch
    arguments: tuple[Any, ...]


class Experience(abc.ABC):
    @abc.abstractmethod
    def start(self, learner: Learner, seed: int, checkpoint: Checkpoint | None, episodes_go_on: bool) -> Learner:
        """Begins, or goes back to a checkpoint. A collector is already where it should be."""

    @abc.abstractmethod
    def run_epoch(self, learner: Learner, epoch: int, clock: Clock) -> Epoch:
        """Uses up the learner that it is given."""

    def next_fused_call(self, learner: Learner, epoch: int, clock: Clock) -> FusedCall | None:
        """Returns what `run_epoch` is going to call, if the epoch is one pure function."""
        return None

    def state(self) -> Tree:
        """Returns the arrays that a checkpoint holds under `source`, as "replay/..."."""
        return {}

    def logs(self) -> Mapping[str, Log]:
        return {}
