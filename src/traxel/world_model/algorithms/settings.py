"""How a trainer learns its world model."""

import dataclasses
from typing import Annotated, Any

import optax

from traxel.settings import checks
from traxel.settings.checks import Count, Settings
from traxel.trainer.schedules.scheduled import OptionalSchedulable


@dataclasses.dataclass(frozen=True)
class WorldModelSettings(Settings):
    """Before each epoch of play, the world model is trained on the replay buffer. Schedules count real steps.

    Attributes:
      world_model: A stock world model, or a network of your own. The trainer's default suits the observations.
      window: Observations in a sequence of its training. The default is the model's own: 2 for an MLP.
      world_model_optimizer, world_model_learning_rate, world_model_batch_size: The default rate is 0.001.
      n_world_model_updates: In each epoch.
    """

    world_model: Any = None
    window: Annotated[int | None, checks.optional(checks.whole_number(2))] = None
    world_model_optimizer: Any = optax.adam
    world_model_learning_rate: OptionalSchedulable = None
    world_model_batch_size: Count = 128
    n_world_model_updates: Count = 2000
