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
    """PPO's settings.

    A schedule counts environment steps, and is read once in each epoch.

    Attributes:
      two_towers: Whether the value function has a body of its own. False shares one with the policy.
      initial_std: The first standard deviation of Box actions, as a fraction of half their range. It is then learned,
        and is the same in every state. None means 1.
      optimizer (Optax optimizer): An uncalled one such as `optax.adamw`, or a ready-made one with its own
        rate.
      learning_rate: The learning rate. None means 0.001, or 0.0004 with `memory`.
      max_gradient_norm: Gradient clipping: the largest global norm. None or `inf` turns it off.
      batch_size: The size of a minibatch, which must divide the rollout. None means a quarter of the rollout.
      n_passes: How many times an epoch goes over its rollout. Other libraries call these the epochs.
      gamma: The discount factor.
      lambda_: The lambda of generalized advantage estimation (GAE), which trades bias (0) against variance (1).
      clip_epsilon: The clip range: how far from 1 the probability ratio may go and still be rewarded.
      value_clip: Clips how far the value may move from its old prediction, in units of return. None or `inf` does not.
      value_weight: The coefficient of the value's mean squared error in the loss.
      entropy_weight: The coefficient of the entropy bonus. Raise it to explore for longer.
      target_kl: Ends an epoch's updates at the first minibatch whose KL estimate is over 1.5 times this. None or `inf`
        never does.
      normalize_advantages: Standardizes the advantages in each minibatch.
      normalize_rewards: Divides rewards by the running standard deviation of the discounted return, and clips them to
        ±10. None means True for Box actions, and in a resumed run what it began with.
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
