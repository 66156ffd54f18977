"""Stock networks, and the init/apply contract that every model is adapted to."""

from traxel.models.contract import Model
from traxel.models.mlp import MLP

__all__ = ["MLP", "Model"]
