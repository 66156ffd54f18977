"""Supervised training: the `Loop`, its tasks, data and metrics."""

from traxel.supervised.datasets import digits
from traxel.supervised.inputs import Inputs
from traxel.supervised.loading import TrainedModel
from traxel.supervised.loop import Loop
from traxel.supervised.metrics import accuracy, cross_entropy, l2_loss
from traxel.supervised.tasks import EvalTask, TrainTask
from traxel.supervised.training import train

__all__ = [
    "EvalTask",
    "Inputs",
    "Loop",
    "TrainTask",
    "TrainedModel",
    "accuracy",
    "cross_entropy",
    "digits",
    "l2_loss",
    "train",
]
