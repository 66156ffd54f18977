"""How a trainer learns its world model."""

import dataclasses
from typing import Annotated, Any

import optax

from traxel.settings import checks
from traxel.settings.checks import Count, Settings
from traxel.trainer.schedules.scheduled import OptionalSchedulable


@dataclasses.dataclass(frozen=True)
class WorldModelSettings(Settings):
    """The world model.

    Before each epoch of play, it is trained on the replay buffer. Schedules count real steps.

    Attributes:
      world_model (module | Callable | None): A stock world model, or a network of your own. None means a
        `PixelWorldModel` for images, and otherwise an `MLPWorldModel`.
      window: The observations in one of its training sequences. None means the model's own number, which is 2 for an
        MLP.
      world_model_optimizer (Optax optimizer): The world model's optimizer. Its gradients are clipped to norm 1.
      world_model_learning_rate: The world model's learning rate. None means 0.001.
      world_model_batch_size: The sequences in one update of the world model.
      n_world_model_updates: The world model's updates before each epoch.
    """

    world_model: Any = None
    window: Annotated[int | None, checks.optional(checks.whole_number(2))] = None
    world_model_optimizer: Any = optax.adam
    world_model_learning_rate: OptionalSchedulable = None
    world_model_batch_size: Count = 128
    n_world_model_updates: Count = 2000
