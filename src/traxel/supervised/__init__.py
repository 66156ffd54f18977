"""Supervised training: the `Loop`, its tasks, data, metrics and callbacks."""

from traxel.supervised.callbacks import EarlyStopping, Profile, TrainingStepCallback
from traxel.supervised.data.array_files import read_idx
from traxel.supervised.data.augmentation import shift_and_flip
from traxel.supervised.data.pipeline import Inputs, Pipeline
from traxel.supervised.data.text import text_files
from traxel.supervised.datasets import digits, fashion_mnist
from traxel.supervised.loading import TrainedModel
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
from traxel.supervised.training import train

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
