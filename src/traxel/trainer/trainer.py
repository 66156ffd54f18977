"""The base of every trainer. It owns the effects: files, clocks, signals and writers."""

import abc
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from traxel._version import __version__
from traxel.errors import UsageError, non_finite_error
from traxel.jaxboard import SummaryWriter
from traxel.models.contract import Tree
from traxel.seeds import derive_key, draw_seed
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.settings.describe import describe
from traxel.settings.flat import flat_values
from traxel.trainer import hosts
from traxel.trainer.changes import Change, find_changes
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.checkpoints.plan import SavePlan, find_best_curves
from traxel.trainer.compiling import run_once_options
from traxel.trainer.control import Controls
from traxel.trainer.devices import Devices, as_key
from traxel.trainer.driving import drive
from traxel.trainer.history import History
from traxel.trainer.monitor import Monitor
from traxel.trainer.named_arrays import NamedArrays, to_named
from traxel.trainer.restoring import restore_learner
from traxel.trainer.run_folder import RunFolder
from traxel.trainer.schedules import Clock, DecayWatch, Moving, is_constant
from traxel.trainer.scores import Curve, Scores, name_of
from traxel.trainer.settings import Budget, RunSettings
from traxel.trainer.state import Learner, TrainerState
from traxel.trainer.stretch import Stretch
from traxel.trainer.warm_start import warm_start
from traxel.trax_names import trax_hint

logger = logging.getLogger(__name__)

_MOST_WEIGHTS_MADE_UNOPTIMIZED = 100_000

check_path = checks.optional(checks.path_or_url)


class Trainer(abc.ABC):
    """Restores or initializes a run, trains it, evaluates it and saves it. Use it as a context manager.

    A subclass builds its parts, fills in the abstract methods, and ends its constructor with `_launch`.

    Attributes:
      step: Updates so far in a supervised run; environment steps in an RL run.
      epoch: Whole epochs so far.
      random_seed: The run's seed, whether it was given, restored or drawn.
      settings: The settings as plain data, as `model.pkl` and the HParams tab hold them.
      changes: Every setting that was changed on a resume of this run.
      stop_reason: Why the run ended before its budget, if it did.
    """

    def __init__(self, run: RunSettings, splits_learner: bool = False) -> None:
        self._run = run
        self._devices = Devices(run.n_devices, spans_hosts=True, splits_learner=splits_learner)
        self._monitor = run.monitor or Monitor()
        self._resources = contextlib.ExitStack()
        self._folder = RunFolder.nowhere()
        self._why_unusable: str | None = None
        self._is_closed = False
        self.stop_reason: str | None = None

    def reset(self, output_dir: PathLike | None, init_checkpoint: PathLike | None = None) -> None:
        """Moves to `output_dir`: restores its `model.pkl`, or else initializes. Nothing compiles again.

        Args:
          output_dir: The run's folder, or None to write no files.
          init_checkpoint: A run or checkpoint whose weights a new run starts from.
        """
        if self._is_closed:
            raise UsageError("This trainer is closed. Make a new one.")
        self._open(check_path("output_dir", output_dir), check_path("init_checkpoint", init_checkpoint), None)

    def run(self, n_steps: int) -> None:
        """Trains for that many more steps (RL rounds up to whole epochs), then evaluates, saves and snapshots."""
        self.stop_reason = None
        self.run_until(self.step + checks.check_natural("n_steps", n_steps))

    def run_until(self, steps: int | None = None, n_epochs: int | None = None) -> None:
        """Trains until the run has `steps` or `n_epochs` in all, whichever comes first, unless it was stopped."""
        self._train(Budget(steps, n_epochs), ends_run=True)

    def train_epoch(self) -> None:
        """Trains to the end of the current epoch, evaluating and saving if either is due."""
        self.stop_reason = None
        self._train(Budget(n_epochs=self.epoch + 1), ends_run=False)

    def evaluate(self) -> dict[str, float]:
        """Evaluates the current weights, logs the result and returns it. It never changes training."""
        self._require_usable()
        scores = self._evaluate_and_log()
        if self._plan.has_new_best:
            self.save()
        return {name_of(curve): value for curve, value in scores.items()}

    def save(self) -> None:
        """Writes `model.pkl` and waits for it, unless the trainer has no folder or saves no checkpoints."""
        self._require_usable()
        self._start_save()
        self._folder.background.wait()
        hosts.wait_for_all()

    def close(self) -> None:
        """Closes the writers and environments and frees the folder. It does not save."""
        self._is_closed, self._why_unusable = True, "is closed. Make a new one"
        with self._resources:
            self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # A type checker would then accept any name.

        def __getattr__(self, name: str) -> Any:
            if hint := trax_hint(name):
                raise AttributeError(f"{type(self).__name__} has no {name}.{hint}")
            return object.__getattribute__(self, name)

    def writer(self, mode: str) -> SummaryWriter:
        """Returns the trainer's one writer for the subfolder `mode`."""
        return self._folder.summaries.writer(mode)

    def log_summary(
        self, values: Mapping[str, Any], mode: str = "train", value_prefix: str = "", stdout: bool = True
    ) -> None:
        """Logs at the current step. Numbers also go into the history, and to the console if `stdout`.

        Arrays become images, and strings text.
        """
        self._require_usable()
        tagged = {f"{value_prefix}{tag}": value for tag, value in values.items()}
        for tag, number in self._folder.summaries.log_any(mode, self.step, tagged).items():
            if stdout:
                logger.info("Step %d: %s %s %.6g", self.step, mode, tag, number)

    def write_text(self, tag: str, text: str) -> None:
        """Shows a note about this start in TensorBoard's Text tab, exactly as given."""
        self._folder.summaries.write_text(tag, text)

    @property
    def history(self) -> History:
        return self._folder.summaries.history

    @property
    def best_checkpoints(self) -> dict[str, dict[str, Any]]:
        """The `metric`, `value` and `step` of `checkpoints/highest` and `checkpoints/lowest`, if kept."""
        return dict(self._plan.best)

    @property
    def output_dir(self) -> Path | None:
        return self._folder.path

    @property
    def n_devices(self) -> int:
        return self._devices.count

    @property
    def state(self) -> TrainerState:
        """A copy, so it stays valid while training goes on."""
        learner, source = jax.tree.map(lambda leaf: leaf.copy(), (self._learner, self._source_state()))
        return TrainerState(self.step, self.epoch, learner, source)

    @abc.abstractmethod
    def _init_learner(self, key: PRNGKeyArray) -> Learner:
        """A pure function: it is compiled once."""

    @abc.abstractmethod
    def _start_source(self, record: Record | None) -> None:
        """Puts the data where the checkpoint left it, or at its start."""

    @abc.abstractmethod
    def _source_state(self) -> Tree:
        """Returns where the data stands, as arrays."""

    @abc.abstractmethod
    def _advance(self) -> None:
        """Trains as little as can be saved, and moves `step` and `epoch` on. It need not wait for the device."""

    @abc.abstractmethod
    def _settle(self, *, ends_run: bool = False) -> None:
        """Waits for the device, logs what is outstanding, and raises if training has gone wrong."""

    @abc.abstractmethod
    def _final_step(self, budget: Budget) -> int:
        """Returns where the budget will be spent, to show the progress. If epochs vary in length, it is a guess."""

    @abc.abstractmethod
    def _evaluate(self) -> Scores:
        """Measures the current weights."""

    def _launch(
        self,
        output_dir: PathLike | None,
        *,
        settings: Mapping[str, Any],
        blueprint: Callable[[], Mapping[str, Any]],
        vital_settings: Mapping[str, Moving | None],
        eval_curves: Sequence[Curve],
        eval_every_n: int | None,
    ) -> None:
        """Opens the run.

        Args:
          output_dir: The run's folder, if any.
          settings: The subclass's own, by the names that users give them.
          blueprint: Returns plain data from which the network can be rebuilt. It is called at the first save.
          vital_settings: Those at whose zero nothing is learned, to warn when one has decayed to it.
          eval_curves: What `_evaluate` returns; none if the run does not evaluate.
          eval_every_n: The period of evaluation in epochs. A run also evaluates at its end.
        """
        own = {name: value for name, value in flat_values(self._run).items() if name != "monitor"}
        self.settings: dict[str, Any] = describe({"trainer": type(self).__name__, **settings, **own})
        self._blueprint = functools.cache(blueprint)
        self._watches = [
            DecayWatch(name, value) for name, value in vital_settings.items() if value and not is_constant(value)
        ]
        self._eval_curves, self._eval_every_n = eval_curves, eval_every_n
        self._best_curves = find_best_curves(self._run.saving, eval_curves)
        self._controls = Controls(settings, eval_curves)
        initialize = self._devices.jit(lambda key_data: self._init_learner(as_key(key_data)))
        self._shapes: Learner = jax.eval_shape(initialize, derive_key(0, "weights"))
        is_small = sum(leaf.size for leaf in jax.tree.leaves(self._shapes.weights)) <= _MOST_WEIGHTS_MADE_UNOPTIMIZED
        self._initialize = self._devices.jit(initialize, compiler_options=run_once_options() if is_small else None)
        self._check_shapes(self._shapes)
        self._monitor.on_ready(self)
        self._open(check_path("output_dir", output_dir), self._run.init_checkpoint, self._run.resume_from)

    def _check_shapes(self, shapes: Learner) -> None:  # noqa: B027
        """May refuse a model that does not suit the data, before any file is touched."""

    def _logs(self) -> Mapping[str, Log]:
        """Returns the state that is saved bit by bit."""
        return {}

    def _own_record(self) -> Record:
        """Returns plain data for the checkpoint, which `_start_source` gets back."""
        return {}

    def _wants_save(self) -> bool:
        """May ask for a save at this step, beside those that the settings make due."""
        return False

    def _is_step_named(self) -> bool:
        """Whether the user has named this step, so that it is saved and kept for good."""
        return False

    def _data_fingerprints(self) -> Mapping[str, str]:
        """Returns a digest for each set of data, by what messages call it, so that other data is noticed."""
        return {}

    def _finish(self) -> None:  # noqa: B027
        """May write results, once a run has reached its budget and is saved."""

    def _clock(self) -> Clock:
        return self._controls.clock(self.step, self.history)

    def _open(self, path: Path | None, init_checkpoint: Path | None, resume_from: Path | None) -> None:
        self._why_unusable = "could not open its folder. Call reset with another"
        self._folder.close()
        try:
            self._folder = RunFolder(path, self._run, resume_from)
        except OSError as error:
            raise UsageError(f"Cannot open {path}: {error.strerror}. Nothing was changed.") from error
        try:
            record = self._folder.take_record()
            seeds = [self._run.random_seed, record and record["settings"]["random_seed"], draw_seed()]
            self.random_seed: int = hosts.gather(next(seed for seed in seeds if isinstance(seed, int)))[0]
            if len(set(hosts.gather(record and record["step"]))) > 1:
                raise UsageError(
                    f"The hosts see different checkpoints in {path}. Give a folder that all of them share."
                )
            start = {"random_seed": self.random_seed, "init_checkpoint": init_checkpoint, "resume_from": resume_from}
            self.settings |= describe(start)
            self._bindings = self._monitor.bindings(self)
            if record is None:
                self._start_afresh(init_checkpoint)
            else:
                self._restore(record, resume_from if self._folder.is_new_branch else path)
                if init_checkpoint:
                    logger.info("init_checkpoint only starts a new run, so it is not applied now.")
            self._learner: Learner = self._devices.place(self._learner)
            self._start_source(record)
        except BaseException:
            self._folder.close()
            raise
        self._plan = SavePlan(self._run, self._best_curves, record)
        if record:
            self._plan.pin_past_steps(record, self._folder.kept_steps)
        self._has_notes_to_write, self._owes_ending = True, False
        self._why_unusable = None

    def _fresh_learner(self) -> Learner:
        return self._initialize(derive_key(self.random_seed, "weights"))

    def _start_afresh(self, init_checkpoint: Path | None) -> None:
        self.step, self.epoch = 0, 0
        self.changes: list[Change] = []
        self._training_has_changed = False
        self._learner = self._fresh_learner()
        if init_checkpoint:
            self._learner = warm_start(self._learner, init_checkpoint, self._run.init_prefixes)

    def _restore(self, record: Record, place: Path | None) -> None:
        self._learner = restore_learner(record, self._shapes, self._fresh_learner, place)
        self.step, self.epoch = record["step"], record["epoch"]
        logger.info("Restored step %d from %s.", self.step, place)
        new_changes = find_changes(record, self.settings, self._bindings)
        self.changes = [Change(**change) for change in record["changes"]] + new_changes
        self._training_has_changed = any(change.bears_on_training for change in new_changes)
        for change in new_changes:
            logger.warning("%s", change)
        if record["n_devices"] != self.n_devices:
            logger.warning(
                "The resume is inexact: rounding differs between the checkpoint's %d devices and these %d.",
                *(record["n_devices"], self.n_devices),
            )

    def _train(self, budget: Budget, *, ends_run: bool) -> None:
        drive([Stretch(self, budget, ends_run)])

    def _write_notes(self) -> None:
        if self._has_notes_to_write:
            # The HParams tab shows only the metrics of the folder that holds the settings.
            self._folder.write_notes(
                self.settings, self.changes, self._eval_curves[0][0] if self._eval_curves else "train"
            )
            self._has_notes_to_write = False

    def _is_evaluation_due(self, ended_epoch: int | None) -> bool:
        return bool(ended_epoch and self._eval_every_n and ended_epoch % self._eval_every_n == 0)

    def _evaluate_and_log(self) -> Scores:
        self._settle()
        scores = self._evaluate()
        for (folder, tag), value in scores.items():
            self._folder.summaries.log(folder, self.step, {tag: value})
        self._plan.note_evaluation(self.step, scores)
        self._controls.update(self.step, self._folder.summaries)
        return scores

    def _start_save(self, with_snapshot: bool = False, is_joint: bool = False) -> None:
        self._settle()
        best_labels = self._plan.note_save(with_snapshot)
        if self._folder.keeps(with_snapshot):
            self._write_notes()
            self._folder.start_save(self._make_record(), self._logs(), best_labels, with_snapshot, is_joint)

    def _make_record(self) -> Record:
        arrays = {section: to_named(tree) for section, tree in self._learner._asdict().items()}
        _refuse_non_finite(arrays["weights"], self.step)
        return {
            "traxel_version": __version__,
            "step": self.step,
            "epoch": self.epoch,
            "n_devices": self.n_devices,
            "settings": dict(self.settings),
            "bindings": self._bindings,
            "changes": [change._asdict() for change in self.changes],
            "blueprint": dict(self._blueprint()),
            "permanent_steps": list(self._plan.permanent_steps),
            "best_checkpoints": dict(self._plan.best),
            "history": self.history.to_dict(),
            "source": to_named(self._source_state()),
            **arrays,
            **self._own_record(),
        }

    def _require_usable(self) -> None:
        if self._why_unusable:
            raise UsageError(f"This trainer {self._why_unusable}.")


def _refuse_non_finite(weights: NamedArrays, step: int) -> None:
    for name, array in weights.items():
        if not np.isfinite(array).all():
            raise non_finite_error(f"the weight {name}", step, "Try a lower learning rate.")
