"""What DQN, SAC, TD3 and IQL share: rounds of a few steps and a few updates, over a replay buffer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self

import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError
from traxel.rl.algorithms.updates import learn_from_batches
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.problem import Problem, Solution, optimizer_for, whole_multiple
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.replay.settings import DEFAULT_N_SAMPLED_GOALS, GoalStrategy, ReplaySpec
from traxel.rl.tracking.health import HealthCheck
from traxel.rl.tracking.metrics import GRADIENTS_L2, N_OPTIMIZER_STEPS, N_UPDATES, REPLAY_SIZE
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.settings import checks
from traxel.settings.checks import Count, Fraction, Natural, OptionalCount, OptionalLimit
from traxel.settings.flat import flat_values
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, OptionalSchedulable, Scalar
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import LEARNING_RATE

Tau = Annotated[float, checks.number(0, 1, exclude_low=True)]
Update = Callable[[Clock, Learner, Batch, PRNGKeyArray], tuple[Learner, PerSample, Metrics]]

Q_MEAN = Metric("train/q_mean", "The mean Q value of the actions that were taken.")
CRITIC_LOSS = Metric("train/critic_loss", "Half the squared TD error, summed over critics.", must_be_finite=True)
OF_ROUNDS = (Q_MEAN, LEARNING_RATE, GRADIENTS_L2, N_OPTIMIZER_STEPS, N_UPDATES, REPLAY_SIZE)

_DEFAULT_IMPORTANCE_EXPONENT = 0.5
_COUNTED_IN_32_BITS = (
    "n_interactions_per_round",
    "n_updates_per_round",
    "target_sync_steps",
    "target_sync_updates",
    "policy_delay",
)
_MOST_COUNTED = 1 << 30


@dataclasses.dataclass(frozen=True)
class OffPolicySettings(checks.Settings):
    """What the off-policy algorithms share.

    A round collects a few steps, then makes a few updates. Schedules count environment steps.

    Attributes:
      optimizer (Optax optimizer): An uncalled one such as `optax.adamw`, or a ready-made one with its own
        rate. An actor and its critics each get their own.
      max_gradient_norm: Gradient clipping: the largest global norm. None turns it off.
      batch_size: The transitions in one update.
      gamma: The discount factor.
      priority_exponent: Above 0, this turns on prioritized experience replay (PER): transitions are drawn in proportion
        to their absolute TD error to this power. 0.6 is usual.
      importance_exponent: How fully importance weights correct the loss for prioritized draws, from 0 to 1. None means
        0.5.
      hindsight: Turns on hindsight experience replay (HER) in a goal environment. A new goal is one that the episode
        achieved: at this step or later for 'future', at its end for 'final', or at any step for 'episode'.
      n_sampled_goals: With `hindsight`, the relabelled transitions for each one that keeps its goal. None means 4.
    """

    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    max_gradient_norm: OptionalLimit = None
    batch_size: Count = 256
    n_interactions_per_round: OptionalCount = None
    n_updates_per_round: OptionalCount = None
    min_replay_size: Natural = 100
    gamma: Fraction = 0.99
    n_step_return: OptionalCount = None
    priority_exponent: Fraction = 0.0
    importance_exponent: OptionalSchedulable = None
    hindsight: GoalStrategy = None
    n_sampled_goals: OptionalCount = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.importance_exponent is not None and not self.priority_exponent:
            raise UsageError("importance_exponent would be ignored, because priority_exponent is 0. Try 0.6 for that.")
        if self.n_sampled_goals and not self.hindsight:
            raise UsageError("n_sampled_goals would be ignored, because hindsight is None. Set that to 'future'.")
        for name in _COUNTED_IN_32_BITS:
            if (count := getattr(self, name, None) or 0) > _MOST_COUNTED:
                raise UsageError(f"{name} must be at most {_MOST_COUNTED:,}, but is {count:,}.")

    def with_defaults(self, **defaults: Any) -> Self:
        """Fills in those that are None."""
        return dataclasses.replace(self, **{name: x for name, x in defaults.items() if getattr(self, name) is None})

    def in_rounds(self, problem: Problem, default_size: int = 1, default_updates_per_step: float = 1) -> Any:
        """Fills in every default of this class but the learning rate."""
        name = "n_interactions_per_round"
        size = whole_multiple(name, self.n_interactions_per_round, default_size, problem.n_envs, "n_envs")
        return self.with_defaults(
            n_interactions_per_round=size,
            n_updates_per_round=max(int(size * default_updates_per_step), 1),
            n_step_return=1,
            importance_exponent=_DEFAULT_IMPORTANCE_EXPONENT if self.priority_exponent else None,
            n_sampled_goals=DEFAULT_N_SAMPLED_GOALS if self.hindsight else None,
        )


@dataclasses.dataclass(frozen=True)
class ActorCriticSettings(OffPolicySettings):
    """What the off-policy actor-critic algorithms share.

    Attributes:
      n_interactions_per_round: The environment steps between updates, a multiple of `n_envs`. None means one step of
        each environment.
      n_updates_per_round: The gradient steps after each round. None means one for each environment step, so more
        environments do not mean fewer updates.
      min_replay_size: The warm-up: a run takes this many uniform random actions first, and makes no update until the
        replay buffer holds this many observations, or a whole dataset.
      n_step_return: How many rewards a target sums before it bootstraps, at most 100. None means 1.
      target_tau: The coefficient of Polyak averaging: the fraction of the way that the target networks move each time.
      n_critics: How many Q networks there are. The least of their values counts.
      critic_widths: The widths of each critic's layers. None means those of `model` if it is an `MLP`, or else (256,
        256).
    """

    target_tau: Tau = 0.005
    n_critics: Count = 2
    critic_widths: Annotated[tuple[int, ...] | None, checks.optional(checks.tuple_of(checks.check_count))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_widths == ():
            raise UsageError("critic_widths is empty, and a linear critic has no best action. Give at least one.")

    def for_network(
        self, network: PolicyNetwork, default_rate: float, **other_towers: str
    ) -> tuple[Self, Mapping[str, Optimizer]]:
        """Fills in the rate and the widths. Also returns the optimizers 'actor', 'critics', and any others."""
        chosen = network, self.optimizer, self.learning_rate, self.max_gradient_norm
        towers = {"actor": "torso", "critics": "critic_torso"} | other_towers
        optimizers = {name: optimizer_for(*chosen, default_rate=default_rate, tower=x) for name, x in towers.items()}
        found = {
            "learning_rate": optimizers["actor"].learning_rate,
            "critic_widths": network.arguments["critic_widths"],
        }
        return dataclasses.replace(self, **found), optimizers


def off_policy_solution(
    problem: Problem,
    algorithm: ReplayAlgorithm,
    network: PolicyNetwork,
    settings: Any,
    metrics: Sequence[Metric],
    health_check: HealthCheck,
    default_capacity: int = 1_000_000,
    default_epoch_size: int = 1000,
) -> Solution:
    """Takes `OffPolicySettings` with their defaults filled in."""
    replay = ReplaySpec(
        settings.batch_size,
        settings.gamma,
        settings.n_step_return,
        settings.min_replay_size,
        settings.priority_exponent,
        settings.importance_exponent or 0.0,
        default_capacity,
        hindsight=settings.hindsight,
        n_sampled_goals=settings.n_sampled_goals or DEFAULT_N_SAMPLED_GOALS,
    )
    size, vital = settings.n_interactions_per_round, {"The learning rate": settings.learning_rate}
    pace = Pace(size, problem.epoch_size(default_epoch_size, size) // size)
    return Solution(algorithm, network, pace, flat_values(settings), vital, replay, metrics, [health_check])


def learn_for_a_round(
    update: Update,
    optimizer: Optimizer,
    settings: Any,
    learner: Learner,
    replay: Replay,
    key: PRNGKeyArray,
    clock: Clock,
) -> tuple[Learner, Replay, Metrics]:
    """`update` counts itself in the extras' `n_updates`. The optimizer's rate is the one that is logged."""
    update_now = functools.partial(update, clock)
    learner, replay, metrics = learn_from_batches(update_now, learner, replay, key, clock, settings.n_updates_per_round)
    metrics |= optimizer.rate_metrics(clock.after(settings.n_interactions_per_round))
    return learner, replay, metrics | {N_UPDATES.tag: learner.extras["n_updates"]}


def polyak_share(n_updates: Array, tau: float, period: int = 1) -> Scalar:
    """How far a target network moves before an update. The first is a copy, which carries a warm start over."""
    return jnp.where(n_updates == 0, 1.0, jnp.where(n_updates % period == 0, tau, 0.0))
