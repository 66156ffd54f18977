"""PPO's settings."""

import dataclasses
from typing import Annotated, Any

import optax

from traxel.settings.checks import (
    Count,
    Flag,
    Fraction,
    NonNegative,
    OptionalCount,
    OptionalLimit,
    OptionalPositive,
    Settings,
    flag,
    optional,
)
from traxel.trainer.schedules.scheduled import OptionalSchedulable, Schedulable


@dataclasses.dataclass(frozen=True)
class PPOSettings(Settings):
    """PPO's own settings. A schedule counts environment steps, and is read once in each epoch.

    Attributes:
      two_towers: Whether the value has a body of its own.
      initial_std: For Box actions, as a share of half the range. The default is 1.
      optimizer: An Optax optimizer, uncalled; or a finished transformation with its own rate.
      learning_rate: A number or a schedule. The default is 0.001, or 0.0004 with memory.
      max_gradient_norm: Gradients are scaled down to this global norm; None turns that off.
      batch_size: The minibatch. By default a rollout is split in four; with memory, by environments.
      n_passes: Passes over each rollout.
      gamma: The discount.
      lambda_: GAE's trade between bias (0) and variance (1).
      clip_epsilon: How far from 1 the probability ratio may go and still be rewarded.
      value_clip: If set, the same for the value, in units of return.
      value_weight: The weight of the value's squared error in the loss.
      entropy_weight: The weight of the entropy bonus.
      target_kl: If set, an epoch's updates stop once the KL estimate passes 1.5 times this.
      normalize_advantages: Standardizes the advantages of each minibatch.
      normalize_rewards: Divides rewards by the running standard deviation of the discounted return. By default
        PPO does so for Box actions.
    """

    two_towers: Flag = True
    initial_std: OptionalPositive = None
    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    max_gradient_norm: OptionalLimit = 0.5
    batch_size: OptionalCount = None
    n_passes: Count = 10
    gamma: Fraction = 0.99
    lambda_: Fraction = 0.95
    clip_epsilon: Schedulable = 0.2
    value_clip: OptionalLimit = None
    value_weight: NonNegative = 0.5
    entropy_weight: Schedulable = 0.0
    target_kl: OptionalLimit = None
    normalize_advantages: Flag = True
    normalize_rewards: Annotated[bool | None, optional(flag)] = None
