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
    """SAC's own settings. The default learning rate is 0.0003, for the entropy's weight too.

    Attributes:
      target_sync_updates: The period at which the target critics move, in updates.
      entropy_weight: The paper's temperature, alpha: a number or a schedule. By default it is learned.
      initial_entropy_weight: Where a learned one starts; 1 by default.
      target_entropy: What a learned one aims at, for actions from -1 to 1. The default is minus their number.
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
