"""A world model of the user's own architecture."""

from typing import Any

from traxel.errors import UsageError
from traxel.models.world.world_model import WorldModel


def as_world_model(module: Any) -> WorldModel:
    """Takes what `instantiate` returns."""
    if not isinstance(module, WorldModel):
        raise UsageError(f"world_model must be a world model, such as MLPWorldModel, but is a {type(module).__name__}.")
    return module
