"""The base trainer, and what every trainer shares: state, history, callbacks, schedules and checkpoints."""

from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.trainer.callbacks.early_stopping import EarlyStopping
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.callbacks.profiling import Profile
from traxel.trainer.checkpoints.format.checkpoint import Change
from traxel.trainer.schedules.control import reduce_on_plateau
from traxel.trainer.schedules.scheduled import Controlled, cosine_decay, linear_decay
from traxel.trainer.schedules.trax import multifactor, warmup, warmup_and_rsqrt_decay
from traxel.trainer.starting.pretrained import read_arrays
from traxel.trainer.state import Learner, TrainerState
from traxel.trainer.trackers.json_lines import JSONLines
from traxel.trainer.trackers.mlflow import MLflow
from traxel.trainer.trackers.tracker import Point, TrackedRun, Tracker
from traxel.trainer.trackers.wandb import WandB
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.trainer import Trainer

__all__ = [
    "Change",
    "Controlled",
    "EarlyStopping",
    "History",
    "JSONLines",
    "Learner",
    "MLflow",
    "Metric",
    "Monitor",
    "Point",
    "Profile",
    "TrackedRun",
    "Tracker",
    "Trainer",
    "TrainerState",
    "TrainingStepCallback",
    "WandB",
    "cosine_decay",
    "linear_decay",
    "multifactor",
    "read_arrays",
    "reduce_on_plateau",
    "warmup",
    "warmup_and_rsqrt_decay",
]
