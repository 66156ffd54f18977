"""SAC's settings."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.rl.algorithms.off_policy import ActorCriticSettings
from traxel.settings import checks
from traxel.settings.checks import Count, OptionalPositive
from traxel.trainer.schedules.scheduled import OptionalSchedulable


@dataclasses.dataclass(frozen=True)
class SACSettings(ActorCriticSettings):
    """SAC's settings.

    Attributes:
      learning_rate: The learning rate of the actor, the critics and the entropy's weight. None means 0.0003.
      target_sync_updates: Moves the target critics every so many updates.
      entropy_weight: The entropy coefficient, which the paper calls the temperature or alpha. None learns it.
      initial_entropy_weight: Where a learned entropy coefficient starts. None means 1.
      target_entropy: The entropy that a learned coefficient aims at, for actions from -1 to 1. None means minus the
        number of action dimensions.
    """

    target_sync_updates: Count = 1
    entropy_weight: OptionalSchedulable = None
    initial_entropy_weight: OptionalPositive = None
    target_entropy: Annotated[float | None, checks.optional(checks.number())] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("initial_entropy_weight", "target_entropy"):
            if self.entropy_weight is not None and getattr(self, name) is not None:
                raise UsageError(f"{name} would be ignored, because entropy_weight is given. Set one of them to None.")
