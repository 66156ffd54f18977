"""The base trainer, and what every trainer shares: state, history, schedules and checkpoints."""

from traxel.trainer.changes import Change
from traxel.trainer.control import reduce_on_plateau
from traxel.trainer.history import History
from traxel.trainer.monitor import Monitor
from traxel.trainer.schedules import Controlled, cosine_decay, linear_decay
from traxel.trainer.state import Learner, TrainerState
from traxel.trainer.trainer import Trainer
from traxel.trainer.trax_schedules import multifactor, warmup, warmup_and_rsqrt_decay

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
