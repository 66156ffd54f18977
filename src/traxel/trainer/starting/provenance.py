"""What a run was given, and how that has changed from one start to the next."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traxel._version import __version__
from traxel._xla.switch import is_plain_jax
from traxel.errors import UsageError
from traxel.settings.describe import describe
from traxel.trainer.checkpoints.format.checkpoint import Change, Checkpoint, LostRows
from traxel.trainer.named_arrays import list_some
from traxel.trainer.starting import resuming
from traxel.trainer.starting.changes import OF_THE_START, Given, find_changes, net_changes_at, of_training

logger = logging.getLogger(__name__)


class Provenance:
    """The part of a checkpoint that says how it came about.

    Attributes:
      values: The settings as they were given.
      settings: The same as plain data.
      bindings: The front end's names and text for them.
      owners: The names under which those may stand for a setting.
      fingerprints: A digest of each set of data.
      changes: Every setting that was changed on a resume of this run.
      budget_step: The step that the run is on its way to.
    """

    def __init__(self, path: Path | None, given: Given, fingerprints: Mapping[str, str], n_devices: int) -> None:
        self.values, self.bindings, self.fingerprints = dict(given.values), dict(given.bindings), dict(fingerprints)
        self.settings: dict[str, Any] = describe(self.values)
        self.owners = given.owners
        self.changes: list[Change] = []
        self.budget_step: int | None = None
        self._path, self._given, self._n_devices = path, given._replace(values=self.values), n_devices
        self._losses: list[LostRows] = []
        self._n_trained_changes = 0

    def trains_as(self, checkpoint: Checkpoint) -> bool:
        return not of_training(find_changes(checkpoint, self._given), self.bindings)

    def go_on_from(self, checkpoint: Checkpoint, is_new_branch: bool, allow_new_data: bool) -> None:
        """Refuses other data, and reports whatever else differs."""
        kept = {
            name: checkpoint.settings.get(name)
            for name in OF_THE_START
            if not (is_new_branch and name == "resume_from")
        }
        self.values |= kept
        self.settings |= describe(kept)
        new_data = resuming.data_changes(checkpoint, self.fingerprints, allow_new_data)
        if checkpoint.is_initial:
            return
        new_changes = find_changes(checkpoint, self._given) + new_data
        self.changes += checkpoint.changes + new_changes
        # Pretraining moves no step, so the step cannot tell that it has had these.
        self._n_trained_changes = len(checkpoint.changes) if checkpoint.phase_steps and not checkpoint.step else 0
        for change in new_changes:
            logger.warning("%s", change)
        resuming.report_inexactness(checkpoint, self._n_devices)
        self._losses = [*checkpoint.losses, *resuming.report_losses(checkpoint)]

    def untrained_changes(self, step: int) -> list[Change]:
        """Returns those that bear on training and that no step has had yet, though a save may have recorded them."""
        return of_training(net_changes_at(step, self.changes[self._n_trained_changes :]), self.bindings)

    def refuse_untrained_changes(self, step: int) -> None:
        if changes := self.untrained_changes(step):
            raise UsageError(
                f"The run in {self._path} is finished, so it would never train with these settings, "
                f"and nothing was changed:{list_some(list(map(str, changes)))}\n"
                "Raise the budget to go on with them; or choose a new output_dir; or go back to the run's own."
            )

    def add_to(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.replace(
            traxel_version=__version__,
            libraries=resuming.libraries(),
            is_plain_jax=is_plain_jax(),
            n_devices=self._n_devices,
            budget_step=self.budget_step,
            settings=dict(self.settings),
            bindings=self.bindings,
            fingerprints=self.fingerprints,
            changes=list(self.changes),
            losses=self._losses,
        )
