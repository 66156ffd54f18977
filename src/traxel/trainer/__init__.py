"""The base trainer, and what every trainer shares: state, history, schedules and checkpoints."""

from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.checkpoints.format.checkpoint import Change
from traxel.trainer.schedules.control import reduce_on_plateau
from traxel.trainer.schedules.scheduled import Controlled, cosine_decay, linear_decay
from traxel.trainer.schedules.trax import multifactor, warmup, warmup_and_rsqrt_decay
from traxel.trainer.state import Learner, TrainerState
from traxel.trainer.tracking.history import History
from traxel.trainer.trainer import Trainer

__all__ = [
    "Change",
    "Controlled",
    "History",
    "Learner",
    "Monitor",
    "Trainer",
    "TrainerState",
    "cosine_decay",
    "linear_decay",
    "multifactor",
    "reduce_on_plateau",
    "warmup",
    "warmup_and_rsqrt_decay",
]
