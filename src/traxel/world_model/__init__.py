"""World models: their data, loss and evaluation, using them, and training policies inside them."""

from traxel.world_model.algorithms.mbpo.trainer import MBPO
from traxel.world_model.algorithms.simple.trainer import SimPLe
from traxel.world_model.evaluation import SerializedModelEvaluation
from traxel.world_model.inputs import episode_inputs, series_inputs, sine_inputs
from traxel.world_model.loading import Prediction, TrainedWorldModel
from traxel.world_model.losses import disagreement, observation_loss, reward_loss, termination_loss, world_model_loss
from traxel.world_model.terminations import DoneOutside

__all__ = [
    "MBPO",
    "DoneOutside",
    "Prediction",
    "SerializedModelEvaluation",
    "SimPLe",
    "TrainedWorldModel",
    "disagreement",
    "episode_inputs",
    "observation_loss",
    "reward_loss",
    "series_inputs",
    "sine_inputs",
    "termination_loss",
    "world_model_loss",
]
