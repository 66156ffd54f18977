"""Behaviour cloning's settings."""

import dataclasses
from typing import Any

import optax

from traxel.settings.checks import Count, OptionalLimit, Settings
from traxel.trainer.schedules.scheduled import OptionalSchedulable


@dataclasses.dataclass(frozen=True)
class CloningSettings(Settings):
    """Behaviour cloning's own settings.

    Attributes:
      optimizer, learning_rate, max_gradient_norm: As for PPO. The default rate is 0.001.
      batch_size: Transitions in one update.
    """

    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    max_gradient_norm: OptionalLimit = None
    batch_size: Count = 256
