"""What a trainer asks of a phase."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.running.stepping import Pretraining
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.starting.start import Start
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric


class Phase(abc.ABC):
    """Work that takes no real step. It runs before an epoch for as long as it is due, in parts that can each be saved.

    Attributes:
      name: That of its counter, and of the folder of its curves, which go by that counter.
      step: The counter. The source restores it before `start`.
      metrics: Declares what `run_part` and `after_epoch` return.
    """

    name: ClassVar[str]
    step = 0
    metrics: Sequence[Metric] = ()

    @abc.abstractmethod
    def start(self, start: Start, saved: NamedArrays) -> None:
        """Begins, or goes back to a `state`. The real environments and the replay buffer start afterwards."""

    @property
    @abc.abstractmethod
    def is_due(self) -> bool: ...

    @property
    def pretraining(self) -> Pretraining | None:
        """Says how far it is, if it comes once and before step 0."""
        return None

    @abc.abstractmethod
    def run_part(self, learner: Learner, clock: Clock) -> tuple[Learner, Mapping[str, float]]:
        """Uses up the learner, and moves `step` on. Also returns points for its own curves, by tag."""

    def beginning_epoch(self, n_real_epochs: int) -> int | None:
        """Returns the number of the epoch, from 1, if the next part makes the phase's first updates in it."""
        return None

    def trained(self, learner: Learner) -> Learner:
        """Returns the network that the latest part has trained."""
        return learner

    def before_epoch(self, learner: Learner) -> Learner:
        """Returns the learner that plays."""
        return learner

    def after_epoch(self, step: int) -> Mapping[Metric, Any]:
        """Takes the real step, and returns points for the curves that go by it."""
        return {}

    @abc.abstractmethod
    def state(self) -> Tree:
        """Returns the arrays that a checkpoint holds under `source`, as "phases/<name>/..."."""

    def components(self) -> Mapping[str, Learner]:
        return {}


def other_phases_error(checkpoint: Checkpoint) -> UsageError:
    trainer, n_imagined_steps = checkpoint.settings["trainer"], checkpoint.settings.get("n_imagined_steps", 0)
    return UsageError(
        f"This run began as {trainer} with n_imagined_steps = {n_imagined_steps}, and cannot go on with other phases. "
        "Go back to that, or choose a new output_dir; init_checkpoint carries weights over."
    )
