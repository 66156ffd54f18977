"""The metrics that any kind of trainer may log."""

from traxel.trainer.tracking.metrics import Metric

TIMING = "timing"

LEARNING_RATE = Metric(
    "training/learning_rate", "The learning rate; absent if the optimizer brings its own.", reduction="last"
)
UPDATES_PER_SECOND = Metric("training/steps per second", "The updates per second in the epoch.")
EPOCH_SECONDS = Metric("timing/epoch", "The seconds that the epoch took.", TIMING)


def control_factor(setting: str) -> Metric:
    return Metric(f"control/{setting}", f"The factor by which evaluations have scaled {setting}.", reduction="last")
