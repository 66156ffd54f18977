"""AWR's settings."""

import dataclasses
from typing import Any

import optax

from traxel.errors import UsageError
from traxel.settings.checks import (
    Count,
    Flag,
    Fraction,
    OptionalCount,
    OptionalLimit,
    OptionalPositive,
    Positive,
    Settings,
)
from traxel.trainer.schedules.scheduled import OptionalSchedulable, Schedulable

_MOST_UPDATES = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class AWRSettings(Settings):
    """AWR's own settings. An epoch collects, then trains the critic, then the actor. Schedules count environment steps.

    Attributes:
      n_trajectories_per_epoch: Collects until this many episodes have ended, in place of `n_interactions_per_epoch`.
      actor_optimizer, critic_optimizer: Each an Optax optimizer, uncalled, or a finished transformation.
      actor_learning_rate, critic_learning_rate: Numbers or schedules. The defaults are 0.0001 and 0.001.
      n_actor_updates, n_critic_updates: In each epoch.
      max_gradient_norm: Each one's gradients are scaled down to this global norm.
      batch_size: Transitions in one update.
      gamma: The discount.
      lambda_: TD(lambda)'s trade between bias (0) and variance (1).
      beta: The scale of standardized advantages: the smaller, the more the best actions count.
      weight_clip: The most that an action can count.
      entropy_weight: The weight of the entropy bonus.
      initial_std: For Box actions, as a share of half the range. The default is 0.4.
      learn_std: Whether that is trained too.
    """

    n_trajectories_per_epoch: OptionalCount = None
    actor_optimizer: Any = optax.adam
    critic_optimizer: Any = optax.adam
    actor_learning_rate: OptionalSchedulable = None
    critic_learning_rate: OptionalSchedulable = None
    n_actor_updates: Count = 1000
    n_critic_updates: Count = 200
    max_gradient_norm: OptionalLimit = None
    batch_size: Count = 256
    gamma: Fraction = 0.99
    lambda_: Fraction = 0.95
    beta: Positive = 1.0
    weight_clip: Positive = 20.0
    entropy_weight: Schedulable = 0.0
    initial_std: OptionalPositive = None
    learn_std: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_actor_updates + self.n_critic_updates > _MOST_UPDATES:
            raise UsageError(
                f"n_actor_updates ({self.n_actor_updates:,}) and n_critic_updates ({self.n_critic_updates:,}) are "
                f"for one epoch, and may add up to {_MOST_UPDATES:,} at most. Lower them."
            )
