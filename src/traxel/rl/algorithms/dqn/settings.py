"""DQN's settings."""

import dataclasses
from typing import Annotated, Any

import optax

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, Fraction, Natural, OptionalCount, OptionalLimit
from traxel.trainer.schedules.scheduled import OptionalSchedulable, Schedulable

_COUNTED_IN_32_BITS = ("n_interactions_per_round", "n_updates_per_round", "target_sync_steps", "target_sync_updates")
_LIMITS = {"n_step_return": 100} | dict.fromkeys(_COUNTED_IN_32_BITS, 1 << 30)


@dataclasses.dataclass(frozen=True)
class DQNSettings(checks.Settings):
    """DQN's own settings. A round collects a few steps, then makes a few updates. Schedules count environment steps.

    Attributes:
      optimizer, learning_rate, max_gradient_norm: As for PPO. The default rate is 0.001.
      batch_size: Transitions in one update.
      n_interactions_per_round: Environment steps, over all environments. The default is 4, or one for each.
      n_updates_per_round: By default one for every 4 environment steps.
      min_replay_size: No update is made until the replay buffer holds this many observations, or a whole dataset.
      gamma: The discount.
      n_step_return: How many rewards a target sums before it bootstraps.
      exploration_rate: The chance of a random action while collecting.
      target_sync_steps: The period at which the target network moves, in environment steps.
      target_sync_updates: The same in updates. With neither, it is 100 updates, or 1 if `target_tau` is below 1.
      target_tau: The share of the way that the target network moves. Below 1, this is Polyak averaging.
      double: Chooses the next action by the trained network, and values it by the target (van Hasselt et al., 2016).
      dueling: Splits Q into a value and advantages.
      loss: 'huber' or 'squared'.
      priority_exponent: Above 0, replay is prioritized: draws are in proportion to |TD error| to this power.
      importance_exponent: How fully the loss corrects for that, from 0 to 1. The default is 0.5.
      cql_weight: The weight of the conservative penalty (Kumar et al., 2020): 0.3 on a dataset, and otherwise 0.
    """

    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    max_gradient_norm: OptionalLimit = 10.0
    batch_size: Count = 64
    n_interactions_per_round: OptionalCount = None
    n_updates_per_round: OptionalCount = None
    min_replay_size: Natural = 1000
    gamma: Fraction = 0.99
    n_step_return: Count = 1
    exploration_rate: Schedulable = 0.1
    target_sync_steps: OptionalCount = None
    target_sync_updates: OptionalCount = None
    target_tau: Annotated[float, checks.number(0, 1, exclude_low=True)] = 1.0
    double: Flag = False
    dueling: Flag = False
    loss: Annotated[str, checks.one_of(["huber", "squared"])] = "huber"
    priority_exponent: Fraction = 0.0
    importance_exponent: OptionalSchedulable = None
    cql_weight: Annotated[float | None, checks.optional(checks.number(0))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_sync_steps and self.target_sync_updates:
            raise UsageError("target_sync_steps and target_sync_updates are both set. Set one of them to None.")
        if self.importance_exponent is not None and not self.priority_exponent:
            raise UsageError("importance_exponent would be ignored, because priority_exponent is 0. Try 0.6 for that.")
        for name, most in _LIMITS.items():
            if (getattr(self, name) or 0) > most:
                raise UsageError(f"{name} must be at most {most:,}, but is {getattr(self, name):,}.")
        for name in ("exploration_rate", "importance_exponent"):
            if isinstance(getattr(self, name), float):
                checks.number(0, 1)(name, getattr(self, name))
