"""Stock networks, and the init/apply contract that every model is adapted to."""

from traxel.models.cnn import CNN
from traxel.models.frame_stack import FrameStackMLP
from traxel.models.mlp import MLP
from traxel.models.model import Model
from traxel.models.multi_input_cnn import MultiInputCNN
from traxel.models.nature_cnn import NatureCNN
from traxel.models.sequence.encoder_decoder import Transformer
from traxel.models.sequence.rnn import RNNLM
from traxel.models.sequence.transformer import TransformerDecoder, TransformerLM
from traxel.models.wide_resnet import WideResnet
from traxel.models.world.continuous import MLPWorldModel, ScaledMLP
from traxel.models.world.pixels import PixelEncoder, PixelWorldModel
from traxel.models.world.serialized import SerializedModel, SerializedPolicy, TimeSeriesModel

__all__ = [
    "CNN",
    "MLP",
    "RNNLM",
    "FrameStackMLP",
    "MLPWorldModel",
    "Model",
    "MultiInputCNN",
    "NatureCNN",
    "PixelEncoder",
    "PixelWorldModel",
    "ScaledMLP",
    "SerializedModel",
    "SerializedPolicy",
    "TimeSeriesModel",
    "Transformer",
    "TransformerDecoder",
    "TransformerLM",
    "WideResnet",
]
