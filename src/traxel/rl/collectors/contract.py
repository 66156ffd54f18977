"""What a trainer asks of a collector and of an evaluator, whichever kind of environment they hide."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from traxel.models.contract import Tree
from traxel.rl.rollout import EpisodeTotals, Rollout
from traxel.seeds import KeyData
from traxel.settings.checks import Flag, Natural, OptionalCount, Settings
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.state import Learner

Consume = Callable[[Learner, Rollout, EpisodeTotals, KeyData, Any], tuple[Learner, Tree]]
"""A pure `(learner, rollout, totals, key, step) -> (learner, report)`, for the collector to compile."""


@dataclasses.dataclass(frozen=True)
class CollectionSettings(Settings):
    """How experience is gathered.

    Attributes:
      n_interactions_per_epoch: Steps over all environments. The default is 128 for each.
      max_timestep: Cuts a training episode at this length, as a time limit would.
      clip_rewards: The learner sees rewards clipped to -1..1. Reported returns stay raw.
      max_replay_steps: On resume, a host episode that is longer than this starts anew and is not replayed.
    """

    n_interactions_per_epoch: OptionalCount = None
    max_timestep: OptionalCount = None
    clip_rewards: Flag = False
    max_replay_steps: Natural = 30_000


class Collector(abc.ABC):
    """Plays training episodes. The n-th episode of environment i is seeded by (seed, i, n)."""

    @abc.abstractmethod
    def start(self, seed: int, first_episode: int = 0) -> None:
        """Begins a new episode in every environment."""

    @abc.abstractmethod
    def resume(self, seed: int, saved: NamedArrays) -> str | None:
        """Goes back to a saved `state`. Where that fails it begins new episodes, and returns the reason."""

    @abc.abstractmethod
    def state(self) -> Tree:
        """Returns arrays, among them `episode`: each environment's count of episodes so far."""

    @abc.abstractmethod
    def run_epoch(self, learner: Learner, epoch: int, step: int) -> tuple[Learner, Tree]:
        """Collects one rollout and hands it to `Consume`. The results may still be on their way."""


class Episodes(NamedTuple):
    """One entry for each episode played. One with an observation that is not finite has a raw return of NaN."""

    raw_return: npt.NDArray[np.floating[Any]]
    processed_return: npt.NDArray[np.floating[Any]]
    length: npt.NDArray[np.integer[Any]]


class Evaluator(abc.ABC):
    """Plays a fixed set of episodes to their ends, so that short ones count no more than long ones."""

    @abc.abstractmethod
    def play(self, learner: Learner, seed: int, temperature: float) -> Episodes: ...
