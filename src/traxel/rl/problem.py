"""What a trainer's subclass is asked, and what it answers."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.base import BodySettings, PolicyNetwork
from traxel.rl.replay.settings import ReplaySpec
from traxel.rl.spaces import Space
from traxel.rl.tracking.health import HealthCheck
from traxel.rl.types import Algorithm, ReplayAlgorithm
from traxel.settings.memory import check_fits_in_memory
from traxel.trainer.optimizer import DEFAULT_LEARNING_RATE, Optimizer
from traxel.trainer.schedules.scheduled import ScheduledValue
from traxel.trainer.tracking.metrics import Metric, check_metrics

MAX_EPOCH_SIZE = (1 << 31) - 1
# A round's key, and the five numbers and one metric of its report.
_LEAST_BYTES_OF_A_ROUND = 32


@dataclasses.dataclass(frozen=True)
class Problem:
    """What an algorithm must suit.

    Attributes:
      n_interactions_per_epoch: None if the user left it to the trainer.
      is_offline: Whether it learns from a dataset alone.
    """

    observation_space: Space
    action_space: Space
    body: BodySettings
    n_envs: int
    n_interactions_per_epoch: int | None
    is_offline: bool = False

    def epoch_size(self, default: int, round_size: int | None = None) -> int:
        """Returns the user's choice, or else about `default`: whole rounds, or a step for every environment."""
        unit = (round_size, "the steps of a round") if round_size else (self.n_envs, "n_envs")
        if (given := self.n_interactions_per_epoch) and given > MAX_EPOCH_SIZE:
            raise UsageError(
                f"n_interactions_per_epoch must be at most {MAX_EPOCH_SIZE:,}, but is {given:,}. "
                "An epoch is one cycle of collecting and learning: for a long run, raise steps."
            )
        return whole_multiple("n_interactions_per_epoch", given, default, *unit)

    def check(self, solution: "Solution") -> "Solution":
        """Refuses a pace that the collector could not keep, or that would count other steps than it takes."""
        check_metrics("The metrics of a Solution", solution.metrics)
        round_size, n_rounds, n_trajectories = pace = solution.pace
        for name in ("round_size", "n_rounds"):
            if not isinstance(getattr(pace, name), numbers.Integral) or getattr(pace, name) < 1:
                raise UsageError(f"The {name} of {pace} must be a whole number from 1 on. Fix solve.")
        whole_multiple("The pace's round_size", round_size, round_size, self.n_envs, "n_envs")
        if n_trajectories is not None and not isinstance(solution.algorithm, ReplayAlgorithm):
            raise UsageError(
                f"The n_trajectories of {pace} would be ignored: an Algorithm learns from rollouts of a fixed size. "
                "Leave it out."
            )
        if self.n_interactions_per_epoch not in (None, pace.epoch_size):
            raise UsageError(
                f"n_interactions_per_epoch ({self.n_interactions_per_epoch}) would be ignored, because solve gives "
                f"{pace}. Leave it out, or in solve ask problem.epoch_size."
            )
        what = f"An epoch of n_interactions_per_epoch={pace.epoch_size:,}"
        check_fits_in_memory(what, n_rounds * _LEAST_BYTES_OF_A_ROUND, "Lower n_interactions_per_epoch.")
        return solution


class Solution(NamedTuple):
    """An algorithm, and what a run needs to know of it.

    Attributes:
      settings: Its settings by name, with defaults filled in.
      vital_settings: Those at whose zero nothing is learned, to refuse a budget that outlasts one.
      replay: For a `ReplayAlgorithm`, the replay buffer that it learns from.
      metrics: Declares what `learn` returns. A tag that is left out behaves as docs/extending.md says.
      health_checks: Bounds on those metrics. A run that stays beyond one says so once.
    """

    algorithm: Algorithm | ReplayAlgorithm
    network: PolicyNetwork
    pace: Pace
    settings: Mapping[str, Any]
    vital_settings: Mapping[str, ScheduledValue | None] = {}
    replay: ReplaySpec | None = None
    metrics: Sequence[Metric] = ()
    health_checks: Sequence[HealthCheck] = ()


def check_asks_for_its_replay(solution: Solution) -> None:
    has_spec = isinstance(solution.replay, ReplaySpec)
    if isinstance(solution.algorithm, ReplayAlgorithm) and not has_spec:
        raise UsageError("A ReplayAlgorithm needs a replay buffer. In solve, give Solution(replay=ReplaySpec(...)).")
    if not isinstance(solution.algorithm, ReplayAlgorithm) and solution.replay is not None:
        raise UsageError("The Solution's replay would be ignored: only a ReplayAlgorithm learns from one. Fix solve.")


def optimizer_for(
    network: PolicyNetwork,
    optimizer: Any,
    learning_rate: ScheduledValue | None,
    max_gradient_norm: float | None = None,
    *,
    default_rate: float = DEFAULT_LEARNING_RATE,
    tower: str | None = None,
) -> Optimizer:
    """Returns one that leaves frozen towers alone. With a `tower`, it is for that one's weights and no other's."""
    frozen = [name for name in network.frozen_towers if tower in (None, name)]
    return Optimizer(optimizer, learning_rate, default_rate, max_gradient_norm, is_looped=True, frozen_weights=frozen)


def whole_multiple(name: str, given: int | None, default: int, unit: int, unit_name: str) -> int:
    rounded = -(-(given or default) // unit) * unit
    if given not in (None, rounded):
        raise UsageError(
            f"{name} ({given}) does not divide among {unit_name} ({unit}). Use a multiple of {unit}, such as {rounded}."
        )
    return rounded
