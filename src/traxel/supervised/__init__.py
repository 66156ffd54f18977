"""Supervised training: the `Loop`, its tasks, data, metrics and callbacks."""

from traxel.supervised.data.augmentation import shift_and_flip
from traxel.supervised.data.datasets import digits, fashion_mnist, reversed_strings
from traxel.supervised.data.files.arrays import read_idx
from traxel.supervised.data.pipeline import Inputs, Pipeline
from traxel.supervised.data.text.parallel import paired_text_files
from traxel.supervised.data.text.windows import text_files
from traxel.supervised.loop import Loop
from traxel.supervised.metrics.decoded import bleu, chrf, decoded_metric
from traxel.supervised.metrics.per_example import (
    accuracy,
    binary_accuracy,
    binary_cross_entropy,
    bits_per_token,
    cross_entropy,
    l2_loss,
    mean_absolute_error,
    perplexity,
    sequence_accuracy,
    top_k_accuracy,
)
from traxel.supervised.metrics.whole_set import (
    confusion_matrix,
    macro_f1,
    precision,
    r2,
    recall,
    roc_auc,
    whole_set_metric,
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
    "bleu",
    "chrf",
    "confusion_matrix",
    "cross_entropy",
    "decoded_metric",
    "digits",
    "fashion_mnist",
    "l2_loss",
    "macro_f1",
    "mean_absolute_error",
    "paired_text_files",
    "perplexity",
    "precision",
    "r2",
    "read_idx",
    "recall",
    "reversed_strings",
    "roc_auc",
    "sequence_accuracy",
    "shift_and_flip",
    "text_files",
    "top_k_accuracy",
    "train",
    "whole_set_metric",
]
