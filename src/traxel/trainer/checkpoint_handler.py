"""Moves a trainer's state out of a checkpoint, and into one."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from traxel.errors import UsageError
from traxel.trainer.callbacks.states import SavedStates
from traxel.trainer.checkpoints.finiteness import refuse_non_finite
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint, last_data_change
from traxel.trainer.checkpoints.manager import CheckpointManager
from traxel.trainer.checkpoints.starting_point import StartingPoint
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import NamedArrays, list_some, mismatches, named_views, to_named, under
from traxel.trainer.running.stepping import Trainable
from traxel.trainer.settings import RunSettings
from traxel.trainer.spec import TrainerSpec
from traxel.trainer.starting.initializer import Initializer
from traxel.trainer.starting.provenance import Provenance
from traxel.trainer.starting.start import restore_or_initialize
from traxel.trainer.state import Learner
from traxel.trainer.tracking.totals import Totals

LARGE_LEARNER_BYTES = 2**27


class CheckpointHandler:
    """Knows all that a trainer's state is made of: counters, learner, source, metric totals and users' own states.

    Attributes:
      provenance: That of the run which was started last.
      lends_memory: Whether a checkpoint is a view of the learner. Training on while it is written would make a second
        learner, and on a CPU would only compete with the writing.
    """

    provenance: Provenance

    def __init__(
        self,
        trainer: Trainable,
        spec: TrainerSpec,
        initializer: Initializer,
        devices: Devices,
        states: SavedStates,
        totals: Totals,
    ) -> None:
        self._trainer, self._spec, self._initializer, self._devices = trainer, spec, initializer, devices
        self._states, self._totals = states, totals
        self._network_spec = functools.cache(spec.network_spec)
        self._is_large = initializer.n_bytes >= LARGE_LEARNER_BYTES
        self.lends_memory = self._is_large and devices.first.platform == "cpu"

    def start(
        self,
        point: StartingPoint,
        place: Path | None,
        provenance: Provenance,
        settings: RunSettings,
        checkpoints: CheckpointManager,
    ) -> None:
        """Restores the trainer or initializes it, and gives a folder that has no checkpoint its first."""
        trainer, spec, self.provenance = self._trainer, self._spec, provenance
        start = restore_or_initialize(point, place, provenance, self._initializer, settings, spec.warm_start)
        resumed = start.resumed or Checkpoint(step=0)
        trainer.step, trainer.epoch, trainer.learner = resumed.step, resumed.epoch, self._devices.place(start.learner)
        trainer.stop_reason = None if provenance.untrained_changes(resumed.step) else resumed.stop_reason
        checkpoints.forget_scores_up_to(last_data_change(provenance.changes, provenance.fingerprints))
        if start.resumed:
            checkpoints.plan.pin_past_steps(resumed, spec.stepping.is_kept)
        # The source may fit the learner to its data, and does so again when it starts from the initial checkpoint.
        first_arrays = self._arrays(Learner._fields) if checkpoints.saves_checkpoints and not start.restored else None
        trainer.learner = spec.source.start(start._replace(learner=trainer.learner))
        self._states.restore(resumed.callbacks)
        self._totals.restore(under("metrics", resumed.source))
        if first_arrays:
            del first_arrays["slots"]  # They follow from the rest.
            checkpoints.save_initial(self._checkpoint_of(first_arrays, is_initial=True))
        elif point.is_new_branch and checkpoints.saves_checkpoints:
            checkpoints.save_branch(self.checkpoint(), spec.source.logs())

    def checkpoint(self) -> Checkpoint:
        """Returns arrays on the host, which later training cannot change."""
        return self._checkpoint_of(self._arrays(Learner._fields)).replace(
            source=to_named(self.source_state()),
            components=to_named(dict(self._spec.source.components())),
            phase_steps=self._spec.source.phase_steps(),
            callbacks=self._states.take(),
            stop_reason=self._trainer.stop_reason,
        )

    def for_inference(self) -> Checkpoint:
        """The same, without what only training needs."""
        return self._checkpoint_of(self._arrays(["weights", "model_state"]))

    def source_state(self) -> dict[str, Any]:
        totals = self._totals.state()
        return self._spec.source.state() | ({"metrics": totals} if totals else {})

    def _checkpoint_of(self, arrays: Mapping[str, NamedArrays], is_initial: bool = False) -> Checkpoint:
        trainer = self._trainer
        checkpoint = Checkpoint(step=trainer.step, epoch=trainer.epoch, network_spec=dict(self._network_spec()))
        return self._spec.source.add_to(self.provenance.add_to(checkpoint.replace(**arrays, is_initial=is_initial)))

    def _arrays(self, sections: Sequence[str]) -> dict[str, NamedArrays]:
        on_host = named_views if self._is_large else to_named

        def copy(learner: Learner) -> dict[str, NamedArrays]:
            return {section: on_host(getattr(learner, section)) for section in sections}

        trainer, initializer = self._trainer, self._initializer
        arrays = copy(trainer.learner)
        shapes = {section: getattr(initializer.shapes, section) for section in sections}
        if problems := [
            line for name in sections for line in mismatches(shapes[name], arrays[name], "now", "at first")
        ]:
            raise UsageError(
                "The learner has other arrays than init_learner gave, so its checkpoint could not be resumed:"
                f"{list_some(problems)}\nKeep each array's shape and type in train_step."
            )
        refuse_non_finite(arrays, initializer.shapes, trainer.step, lambda: copy(initializer(trainer.random_seed)))
        return arrays
