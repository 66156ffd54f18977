"""Supervised training: the `Loop`, its tasks, data, metrics and callbacks."""

from traxel.supervised.data.augmentation import shift_and_flip
from traxel.supervised.data.datasets import digits, fashion_mnist
from traxel.supervised.data.files.arrays import read_idx
from traxel.supervised.data.pipeline import Inputs, Pipeline
from traxel.supervised.data.text.windows import text_files
from traxel.supervised.loop import Loop
from traxel.supervised.metrics import (
    accuracy,
    binary_accuracy,
    binary_cross_entropy,
    bits_per_token,
    cross_entropy,
    l2_loss,
    perplexity,
    sequence_accuracy,
)
from traxel.supervised.tasks import EvalTask, TrainTask
from traxel.supervised.trained.model import TrainedModel
from traxel.supervised.training import train
from traxel.trainer import EarlyStopping, Profile, TrainingStepCallback

__all__ = [
    "EarlyStopping",
    "EvalTask",
    "Inputs",
    "Loop",
    "Pipeline",
    "Profile",
    "TrainTask",
    "TrainedModel",
    "TrainingStepCallback",
    "accuracy",
    "binary_accuracy",
    "binary_cross_entropy",
    "bits_per_token",
    "cross_entropy",
    "digits",
    "fashion_mnist",
    "l2_loss",
    "perplexity",
    "read_idx",
    "sequence_accuracy",
    "shift_and_flip",
    "text_files",
    "train",
]
