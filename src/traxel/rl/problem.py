"""What a trainer's subclass is asked, and what it answers."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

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
_MOST_WEIGHTS_OF_A_SMALL_UPDATE = 1 << 18


@dataclasses.dataclass(frozen=True)
class Problem:
    """What `solve` is given: the task that the algorithm must suit.

    Attributes:
      observation_space: The observation space of one environment.
      action_space: The action space of one environment.
      body: The user's settings of the network, to pass to `PolicyAndValue` or `ActorAndCritics`.
      n_envs: How many environments are stepped in parallel.
      n_interactions_per_epoch: The user's setting, or None if it was left to the trainer.
      is_offline: Whether the run learns from a dataset alone.
    """

    observation_space: Space
    action_space: Space
    body: BodySettings
    n_envs: int
    n_interactions_per_epoch: int | None
    is_offline: bool = False

    def epoch_size(self, default: int, round_size: int | None = None) -> int:
        """Returns the environment steps in an epoch: `n_interactions_per_epoch`, if the user set it.

        Args:
          default: About how many there are otherwise.
          round_size: The steps in a round, of which an epoch has a whole number. None means one step of each
            environment.
        """
        unit = (round_size, "the steps of a round") if round_size else (self.n_envs, "n_envs")
        if (given := self.n_interactions_per_epoch) and given > MAX_EPOCH_SIZE:
            raise UsageError(
                f"n_interactions_per_epoch must be at most {MAX_EPOCH_SIZE:,}, but is {given:,}. "
                "An epoch is one cycle of collecting and learning: for a long run, raise steps."
            )
        return whole_multiple("n_interactions_per_epoch", given, default, *unit)

    def check(self, solution: "Solution") -> "Solution":
        """Refuses a pace that the collector could not keep, or that would count other steps than it takes.

        Args:
          solution (Solution): What `solve` returns. The trainer makes this check itself.
        """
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
    """What `solve` returns: an algorithm, and what a run needs to know of it.

    Attributes:
      algorithm: The pure functions that initialize, act and learn.
      network: A `PolicyAndValue`, an `ActorAndCritics` or a subclass. It is what `load_policy` rebuilds.
      pace: How an epoch divides into rounds.
      settings: The algorithm's settings by name, for the checkpoint, the HParams tab and the report of changes.
      vital_settings: Schedules at whose zero nothing is learned, so that a budget that outlasts one is refused.
      replay: For a `ReplayAlgorithm`, the replay buffer that it learns from.
      metrics: Declarations of what `learn` returns. A tag that is left out is logged to `train` as a mean.
      health_checks: Bounds on those metrics, which only stock algorithms set. A run that stays beyond one warns once.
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
    """Returns an optimizer for a policy's network, which leaves frozen towers alone.

    Its `init(weights)` gives the optimizer state. Its `update(weights, slots, clock, loss)` returns `(weights, slots,
    aux, metrics)`, for a function `loss(weights) -> (loss, aux)`.

    Args:
      network: The network to train.
      optimizer (Optax optimizer): An uncalled one such as `optax.adam`, or a ready-made one with its own rate.
      learning_rate: The learning rate. None means `default_rate`, or the transformation's own.
      max_gradient_norm: Gradient clipping: the largest global norm.
      default_rate: The algorithm's default learning rate.
      tower: Makes it an optimizer for one body's weights alone, such as 'torso' or 'critic_torso'.
    """
    frozen = [name for name in network.frozen_towers if tower in (None, name)]
    return Optimizer(optimizer, learning_rate, default_rate, max_gradient_norm, is_looped=True, frozen_weights=frozen)


def whole_multiple(name: str, given: int | None, default: int, unit: int, unit_name: str) -> int:
    rounded = -(-(given or default) // unit) * unit
    if given not in (None, rounded):
        raise UsageError(
            f"{name} ({given}) does not divide among {unit_name} ({unit}). Use a multiple of {unit}, such as {rounded}."
        )
    return rounded


def has_small_updates(solution: Solution) -> bool:
    """A replay buffer gives small batches, and a rollout large ones."""
    if solution.replay:
        return True
    weights, _ = jax.eval_shape(solution.network.init, jax.random.key(0))
    return sum(leaf.size for leaf in jax.tree.leaves(weights)) <= _MOST_WEIGHTS_OF_A_SMALL_UPDATE
