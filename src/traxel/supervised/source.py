"""Where a `Loop`'s data stands: one position for each task."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.task_runner import TaskRunner
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.spec import Source
from traxel.trainer.starting.start import Start
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)


class TaskSource(Source):
    """`sets` are those of training and of evaluation."""

    def __init__(self, runners: Sequence[TaskRunner], sets: Sequence[Examples]) -> None:
        self._runners, self._sets = runners, {examples.name: examples for examples in sets}
        self._random_sets = " and ".join(name for name, examples in self._sets.items() if examples.is_random)

    def check_is_resumable(self) -> None:
        if self._random_sets:
            raise UsageError(
                f"The examples of {self._random_sets} differ each time they are read, so the run could not resume "
                "exactly. Move what is random into a Pipeline's augment, or accept that with allow_new_data=True."
            )

    def fingerprints(self) -> Mapping[str, str]:
        """Another `eval_fraction` counts as other data, since it could evaluate on what was trained on."""
        return {
            name: examples.fingerprint + (f", split at {examples.part.eval_fraction}" if examples.part else "")
            for name, examples in self._sets.items()
        }

    def start(self, start: Start) -> Learner:
        saved = start.resumed.source if start.resumed else {}
        if start.resumed and not (start.resumed.fingerprints or start.values["allow_new_data"]):
            self._check_sizes(start.resumed)
        if start.resumed and self._random_sets:
            logger.warning("The resume is inexact: the examples of %s differ at each reading.", self._random_sets)
        for index, runner in enumerate(self._runners):
            runner.start(start.seed, int(saved.get(f"positions/{index}", 0)))
        return start.learner

    def state(self) -> dict[str, Tree]:
        return {"positions": [np.int64(runner.position) for runner in self._runners]}

    def _check_sizes(self, checkpoint: Checkpoint) -> None:
        """Of its data, a checkpoint without fingerprints knows only the size."""
        for runner in self._runners:
            n_now = runner.examples.n_examples
            if (n_before := checkpoint.settings.get(f"{runner.prefix}n_examples", n_now)) != n_now:
                raise UsageError(
                    f"The run was saved with {n_before} examples in {runner.examples.name}, which now has {n_now}. "
                    "Give the data that it had; or choose a new output_dir; or set allow_new_data=True to go on."
                )
