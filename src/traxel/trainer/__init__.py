"""The base trainer, and what every trainer shares: state, history, schedules and checkpoints."""

from traxel.trainer.history import History
from traxel.trainer.monitor import Monitor
from traxel.trainer.schedules import cosine_decay, linear_decay
from traxel.trainer.state import Learner, TrainerState
from traxel.trainer.trainer import Trainer

__all__ = ["History", "Learner", "Monitor", "Trainer", "TrainerState", "cosine_decay", "linear_decay"]
