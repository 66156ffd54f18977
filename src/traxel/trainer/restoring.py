"""Fits a checkpoint's arrays to the model that is built now."""

from collections.abc import Callable

from traxel.errors import UsageError
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.named_arrays import from_named, list_some, mismatches
from traxel.trainer.state import Learner


def restore_learner(record: Record, shapes: Learner, initialize: Callable[[], Learner], place: object) -> Learner:
    """Returns the stored learner, or refuses if the model or the optimizer no longer fits it.

    Args:
      record: The checkpoint.
      shapes: What the current settings would build.
      initialize: Gives the extras that the checkpoint lacks.
      place: Where the checkpoint is, for messages.
    """
    for what, sections in [("model", ["weights", "model_state"]), ("optimizer", ["slots"])]:
        problems = [line for section in sections for line in mismatches(getattr(shapes, section), record[section])]
        if problems:
            raise UsageError(
                f"The {record['settings']['trainer']} run in {place} has another {what} than these settings "
                f"build, so it cannot resume, and nothing was changed:{list_some(problems)}\n"
                "Go back to its settings, or choose a new output_dir; init_checkpoint carries weights over."
            )
    base = initialize() if mismatches(shapes.extras, record["extras"]) else shapes
    return Learner(*(from_named(tree, record[section]) for section, tree in base._asdict().items()))
