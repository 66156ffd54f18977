"""The metrics that any kind of trainer may log."""

from traxel.trainer.tracking.metrics import Metric

TIMING = "timing"

LEARNING_RATE = Metric(
    "training/learning_rate", "The learning rate; absent if the optimizer brings its own.", reduction="last"
)
UPDATES_PER_SECOND = Metric("training/steps per second", "The updates per second in the epoch.")
EPOCH_SECONDS = Metric("timing/epoch", "The seconds that the epoch took, without compiling.", TIMING)
COMPILATION_SECONDS = Metric(
    "timing/compilation", "The seconds spent compiling since the epoch before, if there were any.", TIMING
)
OF_TIMING = (EPOCH_SECONDS, COMPILATION_SECONDS)

SETTINGS_TABLE = Metric("notes/settings", "Every setting of a start, with the defaults filled in.")
MODEL_TABLE = Metric("notes/model", "The name, shape, type and size of each array of the model.")
SETTINGS_CHANGES = Metric("settings_changes", "The settings that were changed on the run's resumes.")
GIN_CONFIG = Metric("gin_config", "The run's config.gin, if it was started from the command line.")
OF_A_START = (SETTINGS_TABLE, MODEL_TABLE, SETTINGS_CHANGES, GIN_CONFIG)


def control_factor(setting: str) -> Metric:
    return Metric(f"control/{setting}", f"The factor by which evaluations have scaled {setting}.", reduction="last")
