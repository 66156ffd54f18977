"""Behaviour cloning's settings."""

import dataclasses
from typing import Any

import optax

from traxel.settings.checks import Count, OptionalLimit, Settings
from traxel.trainer.schedules.scheduled import OptionalSchedulable


@dataclasses.dataclass(frozen=True)
class CloningSettings(Settings):
    """Behaviour cloning's settings.

    Attributes:
      optimizer (Optax optimizer): An uncalled one such as `optax.adamw`, or a ready-made one with its own
        rate.
      learning_rate: The learning rate. None means 0.001.
      max_gradient_norm: Gradient clipping: the largest global norm. None turns it off.
      batch_size: The transitions in one update.
    """

    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    max_gradient_norm: OptionalLimit = None
    batch_size: Count = 256
