"""SAC's settings."""

import dataclasses
from typing import Annotated, Any

import optax

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Fraction, Natural, OptionalCount, OptionalLimit, OptionalPositive
from traxel.trainer.schedules.scheduled import OptionalSchedulable

_COUNTED_IN_32_BITS = ("n_interactions_per_round", "n_updates_per_round", "target_sync_updates")
_MOST_COUNTED = 1 << 30


@dataclasses.dataclass(frozen=True)
class SACSettings(checks.Settings):
    """SAC's own settings. A round collects a few steps, then makes a few updates. Schedules count environment steps.

    Attributes:
      optimizer, learning_rate, max_gradient_norm: For the actor, the critics and the entropy's weight, each apart.
        The default rate is 0.0003.
      batch_size: Transitions in one update.
      n_interactions_per_round: Environment steps, over all environments. The default is one for each.
      n_updates_per_round: By default one for every environment step.
      min_replay_size: No update is made until the replay buffer holds this many observations, or a whole dataset.
        For as many steps, actions are uniform.
      gamma: The discount.
      n_step_return: How many rewards a target sums before it bootstraps.
      target_tau: The share of the way that the target critics move: Polyak averaging.
      target_sync_updates: The period at which they do, in updates.
      n_critics: How many there are. The least of their values counts.
      critic_widths: Each one's layers. By default they are those of `model`, if it is an `MLP`, or else 256x256.
      entropy_weight: The paper's temperature, alpha: a number or a schedule. By default it is learned.
      initial_entropy_weight: Where a learned one starts; 1 by default.
      target_entropy: What a learned one aims at, for actions from -1 to 1. The default is minus their number.
      priority_exponent: Above 0, replay is prioritized: draws are in proportion to |TD error| to this power.
      importance_exponent: How fully the losses correct for that, from 0 to 1. The default is 0.5.
    """

    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    max_gradient_norm: OptionalLimit = None
    batch_size: Count = 256
    n_interactions_per_round: OptionalCount = None
    n_updates_per_round: OptionalCount = None
    min_replay_size: Natural = 100
    gamma: Fraction = 0.99
    n_step_return: Count = 1
    target_tau: Annotated[float, checks.number(0, 1, exclude_low=True)] = 0.005
    target_sync_updates: Count = 1
    n_critics: Count = 2
    critic_widths: Annotated[tuple[int, ...] | None, checks.optional(checks.tuple_of(checks.check_count))] = None
    entropy_weight: OptionalSchedulable = None
    initial_entropy_weight: OptionalPositive = None
    target_entropy: Annotated[float | None, checks.optional(checks.number())] = None
    priority_exponent: Fraction = 0.0
    importance_exponent: OptionalSchedulable = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("initial_entropy_weight", "target_entropy"):
            if self.entropy_weight is not None and getattr(self, name) is not None:
                raise UsageError(f"{name} would be ignored, because entropy_weight is given. Set one of them to None.")
        if self.importance_exponent is not None and not self.priority_exponent:
            raise UsageError("importance_exponent would be ignored, because priority_exponent is 0. Try 0.6 for that.")
        if self.critic_widths == ():
            raise UsageError("critic_widths is empty, and a linear critic has no best action. Give at least one.")
        for name in _COUNTED_IN_32_BITS:
            if (getattr(self, name) or 0) > _MOST_COUNTED:
                raise UsageError(f"{name} must be at most {_MOST_COUNTED:,}, but is {getattr(self, name):,}.")
