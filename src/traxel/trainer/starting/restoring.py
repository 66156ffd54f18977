"""Fits a checkpoint's arrays to the model that is built now."""

import collections
from collections.abc import Callable

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.names import names_of
from traxel.models.world.world_model import EXCEEDS
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.named_arrays import NamedArrays, from_named, leaves_by_name, list_some, mismatches, under
from traxel.trainer.state import Learner


def restore_learner(
    checkpoint: Checkpoint, shapes: Learner, initialize: Callable[[], Learner], place: object
) -> Learner:
    """Returns the stored learner, or refuses if the model or the optimizer no longer fits it.

    Args:
      checkpoint: The checkpoint.
      shapes: What the current settings would build.
      initialize: Gives the extras that the checkpoint lacks.
      place: Where the checkpoint is, for messages.
    """
    stored = {section: upgraded(tree, getattr(checkpoint, section)) for section, tree in shapes._asdict().items()}
    for what, sections in [("model", ["weights", "model_state"]), ("optimizer", ["slots"])]:
        problems = [line for section in sections for line in mismatches(getattr(shapes, section), stored[section])]
        if problems:
            raise UsageError(
                f"The {checkpoint.settings['trainer']} run in {place} has another {what} than these settings "
                f"build, so it cannot resume, and nothing was changed:{list_some(problems)}\n"
                "Go back to its settings, or choose a new output_dir; init_checkpoint carries weights over."
            )
    base = initialize() if mismatches(shapes.extras, stored["extras"]) else shapes
    return Learner(*(from_named(tree, stored[section]) for section, tree in base._asdict().items()))


def restore_component(checkpoint: Checkpoint, name: str, shapes: Learner) -> Learner:
    """The same for one of the networks that a run keeps beside its learner."""
    sections = under(name, checkpoint.components)
    stored = {section: upgraded(tree, under(section, sections)) for section, tree in shapes._asdict().items()}
    if problems := [line for section, tree in shapes._asdict().items() for line in mismatches(tree, stored[section])]:
        raise UsageError(
            f"This {checkpoint.settings['trainer']} run has another {name} than these settings build, so it cannot "
            f"resume, and nothing was changed:{list_some(problems)}\n"
            "Go back to its settings, or choose a new output_dir; init_checkpoint carries the policy over."
        )
    return Learner(*(from_named(tree, stored[section]) for section, tree in shapes._asdict().items()))


def upgraded(template: Tree, stored: NamedArrays) -> NamedArrays:
    """Returns arrays that an earlier version may have stored, as this one would have."""
    arrays = dict(stored)
    # An Equinox model's state was numbered, and is now named in the same order.
    for path, node in jax.tree.leaves_with_path(template, lambda node: isinstance(node, collections.OrderedDict)):
        if isinstance(node, collections.OrderedDict):
            start = jax.tree_util.keystr(path, simple=True, separator="/") + "/" * bool(path)
            numbered = [f"{start}{number}" for number in range(len(node) + 1)]
            if [name in arrays for name in numbered] == [True] * len(node) + [False]:
                arrays |= {start + new: arrays.pop(old) for old, new in zip(numbered, names_of(node), strict=False)}
    # A world model held to the bounds of its space, whatever the data.
    for name, leaf in leaves_by_name(template).items():
        if name.endswith(f"/{EXCEEDS}") and name.replace(EXCEEDS, "observation") in arrays:
            arrays.setdefault(name, np.zeros(leaf.shape, leaf.dtype))
    return arrays
