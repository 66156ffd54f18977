"""Stock networks, and the init/apply contract that every model is adapted to."""

from traxel.models.contract import Model
from traxel.models.frame_stack import FrameStackMLP
from traxel.models.mlp import MLP
from traxel.models.nature_cnn import NatureCNN

__all__ = ["MLP", "FrameStackMLP", "Model", "NatureCNN"]
