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
    """AWR's settings.

    An epoch collects, then trains the critic, then the actor. Schedules count environment steps.

    Attributes:
      n_trajectories_per_epoch: Collects until at least this many episodes have ended, in place of
        `n_interactions_per_epoch`. It checks every 8 steps of each environment.
      actor_optimizer (Optax optimizer): The actor's optimizer: an uncalled one, or a finished transformation with its
        own rate.
      critic_optimizer (Optax optimizer): The critic's optimizer, in the same forms.
      actor_learning_rate: The actor's learning rate. None means 0.0001.
      critic_learning_rate: The critic's learning rate. None means 0.001.
      n_actor_updates: The actor's gradient steps in each epoch.
      n_critic_updates: The critic's gradient steps in each epoch.
      max_gradient_norm: Gradient clipping: the largest global norm, for the actor and the critic each.
      batch_size: The transitions in one update.
      gamma: The discount factor.
      lambda_: The lambda of TD(lambda) returns, which trades bias (0) against variance (1).
      beta: The temperature of the advantage weights: the smaller, the more the best actions count. Advantages are
        standardized, so the paper's 0.05 does not carry over.
      weight_clip: The largest weight that an action can have.
      entropy_weight: The coefficient of the entropy bonus.
      initial_std: The standard deviation of Box actions, as a fraction of half their range. None means 0.4.
      learn_std: Whether that standard deviation is trained. Otherwise no optimizer moves it.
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
