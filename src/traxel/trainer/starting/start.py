"""Restores a run or initializes one."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.seeds import draw_seed
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.starting_point import StartingPoint
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import mismatches
from traxel.trainer.settings import RunSettings
from traxel.trainer.starting.initializer import Initializer
from traxel.trainer.starting.pretrained import is_foreign
from traxel.trainer.starting.provenance import Provenance
from traxel.trainer.starting.restoring import restore_learner
from traxel.trainer.starting.warm_start import starting_from, warm_start
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)

WarmStart = Callable[[Learner], Learner]
"""Gives a new run's learner weights from elsewhere."""


class Start(NamedTuple):
    """How a run starts.

    Attributes:
      values: The settings as they were given.
      restored: The checkpoint that the learner comes from, which may be the initial one.
      resumed: The same, if it has trained.
      init_checkpoint: The run that a new one's learner comes from, if it has all of that one's weights.
    """

    learner: Learner
    seed: int
    values: Mapping[str, Any]
    restored: Checkpoint | None = None
    resumed: Checkpoint | None = None
    is_new_branch: bool = False
    init_checkpoint: Path | None = None


def choose_seed(given: int | None, point: StartingPoint, path: Path | None) -> int:
    stored = point.checkpoint
    if len(set(hosts.gather(stored and stored.step))) > 1:
        raise UsageError(f"The hosts see different checkpoints in {path}. Give a folder that all of them share.")
    seeds = [given, stored and stored.settings["random_seed"], draw_seed()]
    return hosts.gather(next(seed for seed in seeds if isinstance(seed, int)))[0]


def restore_or_initialize(
    point: StartingPoint,
    place: Path | None,
    provenance: Provenance,
    initializer: Initializer,
    settings: RunSettings,
    other_start: WarmStart | None,
) -> Start:
    """An initial checkpoint binds nothing but the seed, so a run that failed at once can be put right."""
    seed, init_checkpoint = provenance.values["random_seed"], provenance.values["init_checkpoint"]
    stored = point.checkpoint
    provenance.budget_step = stored.budget_step if stored else None
    if stored and (point.resumed or (not init_checkpoint and _keeps_warm_start(stored, provenance, initializer))):
        if point.resumed:
            learner = restore_learner(stored, initializer.shapes, lambda: initializer(seed), place)
        else:
            learner = starting_from(initializer(seed), stored.weights | stored.model_state)
        provenance.go_on_from(stored, point.is_new_branch, settings.allow_new_data)
        logger.info("Restored step %d from %s.", stored.step, place)
        if init_checkpoint:
            logger.info("init_checkpoint only starts a new run, so it is not applied now.")
        return Start(learner, seed, provenance.values, stored, point.resumed, point.is_new_branch)
    if other_start and init_checkpoint:
        raise UsageError("init_checkpoint and init_policy_from_world_model_output_dir are both set. Keep one.")
    learner = initializer(seed)
    if init_checkpoint:
        learner = warm_start(learner, init_checkpoint, settings.init_prefixes, settings.init_mapping)
    elif other_start:
        learner = other_start(learner)
    is_whole_run = init_checkpoint and not (
        settings.init_prefixes or settings.init_mapping or is_foreign(init_checkpoint)
    )
    return Start(learner, seed, provenance.values, init_checkpoint=init_checkpoint if is_whole_run else None)


def _keeps_warm_start(initial: Checkpoint, provenance: Provenance, initializer: Initializer) -> bool:
    """Any other first weights are made again, since the model's initializer may have been fixed meanwhile."""
    return (
        bool(initial.settings["init_checkpoint"])
        and provenance.trains_as(initial)
        and not any(mismatches(getattr(initializer.shapes, x), getattr(initial, x)) for x in ("weights", "model_state"))
    )
