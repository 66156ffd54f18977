"""The base of every trainer. It owns the effects: files, clocks, signals and writers."""

import abc
import contextlib
import functools
import inspect
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

import jax
from jaxtyping import PRNGKeyArray

from traxel._version import __version__
from traxel._xla.options import run_once_options
from traxel.errors import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.models.model import Tree
from traxel.seeds import derive_key, draw_seed
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.settings.describe import describe
from traxel.settings.flat import flat_values
from traxel.settings.memory import check_fits_in_memory
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.checkpoints.finiteness import refuse_non_finite
from traxel.trainer.checkpoints.format.checkpoint import BestScore, Change, Checkpoint, LostRows, last_data_change
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.checkpoints.plan import SavePlan, find_best_curves
from traxel.trainer.distributed import hosts
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.named_arrays import NamedArrays, leaves_by_name, list_some, mismatches, to_named
from traxel.trainer.run import RunFolder
from traxel.trainer.running.together import drive
from traxel.trainer.running.train_loop import Stretch
from traxel.trainer.schedules.control import Controls
from traxel.trainer.schedules.decay_watch import DecayWatch
from traxel.trainer.schedules.scheduled import Clock, ScheduledValue, is_constant
from traxel.trainer.settings import Budget, RunSettings, SaveSettings, SnapshotSettings
from traxel.trainer.starting import resuming
from traxel.trainer.starting.changes import (
    OF_THE_START,
    Given,
    find_changes,
    net_changes_at,
    of_training,
)
from traxel.trainer.starting.restoring import restore_learner
from traxel.trainer.starting.warm_start import warm_start
from traxel.trainer.state import Learner, TrainerState
from traxel.trainer.tracking.curves import Curve, Scores, main_curve, name_of
from traxel.trainer.tracking.history import History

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
        self._splits_learner = splits_learner
        self._monitor = run.monitor or Monitor()
        self._resources = contextlib.ExitStack()
        self._folder = RunFolder.nowhere()
        self._why_unusable: str | None = "has no run yet"
        self._budget_step: int | None = None
        self._is_closed = self._owes_ending = self._training_has_changed = False
        self.stop_reason: str | None = None

    def reset(self, output_dir: PathLike | EllipsisType | None = ..., init_checkpoint: PathLike | None = None) -> None:
        """Moves to `output_dir`: restores its `model.pkl`, or else initializes. Nothing compiles again.

        What is unsaved is saved first, unless the folder is the same: then the run goes back to its last checkpoint.

        Args:
          output_dir: The run's folder, or None to write no files. By default it is the present one.
          init_checkpoint: A run or checkpoint whose weights a new run starts from.
        """
        if self._is_closed:
            raise UsageError("This trainer is closed. Make a new one.")
        path = self.output_dir if output_dir is ... else check_path("output_dir", output_dir)
        start = check_path("init_checkpoint", init_checkpoint)
        if not self._folder.is_at(path):
            self._save_before_leaving()
        self._open(path, start, None)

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
        # Weights that the user has only put in to try them must not replace the trained ones on closing.
        self._has_unsaved_work |= self._learner is self._trained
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
        """Saves what is unsaved, closes the writers and environments, and frees the folder."""
        try:
            # A host that fails alone would wait for the others for good.
            if hosts.count() == 1 or sys.exception() is None:
                self._save_before_leaving()
        finally:
            self._why_unusable = "is closed. Make a new one"
            self._is_closed = True
            with self._resources:
                self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an error, the last checkpoint stands."""
        if error is not None and not self._is_closed:
            self._why_unusable = "has failed"
            if isinstance(error, UsageError):
                self._folder.withdraw_start()
        self.close()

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
    def best_checkpoints(self) -> dict[str, BestScore]:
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
    def _start_source(self, checkpoint: Checkpoint | None) -> None:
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
        spec: Callable[[], Mapping[str, Any]],
        vital_settings: Mapping[str, ScheduledValue | None],
        eval_curves: Sequence[Curve],
        eval_every_n: int | None,
    ) -> None:
        """Opens the run.

        Args:
          output_dir: The run's folder, if any.
          settings: The subclass's own, by the names that users give them.
          spec: Returns plain data from which the network can be rebuilt. It is called at the first save.
          vital_settings: Those at whose zero nothing is learned, to refuse a budget that outlasts one.
          eval_curves: What `_evaluate` returns; none if the run does not evaluate.
          eval_every_n: The period of evaluation in epochs. A run also evaluates at its end.
        """
        own = {name: value for name, value in flat_values(self._run).items() if name != "monitor"}
        self._given_values = {"trainer": type(self).__name__, **settings, **own}
        self.settings: dict[str, Any] = describe(self._given_values)
        self._spec = functools.cache(spec)
        self._watches = [
            DecayWatch(name, value) for name, value in vital_settings.items() if value and not is_constant(value)
        ]
        self._eval_curves, self._eval_every_n = eval_curves, eval_every_n
        self._best_curves = find_best_curves(self._run.saving, eval_curves)
        # A curve that has a checkpoint of its own needs no second copy of the weights.
        main = main_curve(eval_curves)
        self._main_curve = (
            None if main and self._best_curves.get("highest" if main[1] else "lowest") == main[0] else main
        )
        self._controls = Controls(settings, eval_curves)
        initialize = self._devices.jit(lambda key_data: self._init_learner(as_key(key_data)))
        self._shapes: Learner = jax.eval_shape(initialize, derive_key(0, "weights"))
        self._check_size()
        is_small = sum(leaf.size for leaf in jax.tree.leaves(self._shapes.weights)) <= _MOST_WEIGHTS_MADE_UNOPTIMIZED
        self._initialize = self._devices.jit(initialize, compiler_options=run_once_options() if is_small else None)
        self._check_shapes(self._shapes)
        self._monitor.on_ready(self)
        self._open(check_path("output_dir", output_dir), self._run.init_checkpoint, self._run.resume_from)

    def _check_size(self) -> None:
        leaves = leaves_by_name(self._shapes.weights)
        largest = max(leaves, key=lambda name: math.prod(leaves[name].shape), default=None)
        n_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._shapes))
        limit = self._devices.bytes_of_each
        check_fits_in_memory(
            f"The model, {self.settings.get('model')}, with its optimizer's state",
            n_bytes,
            f"Make it smaller: its largest array is {largest}, of shape {leaves[largest].shape if largest else ()}.",
            limit and limit * (self.n_devices if self._splits_learner else 1),
        )

    def _check_budget(self, budget: Budget) -> None:
        """Refuses, before anything is written, to end a run with a result that is not what its settings say."""
        if not (self.stop_reason or budget.is_spent(self.step, self.epoch)):
            final_step = min(self._final_step(budget), budget.steps or sys.maxsize)
            for watch in self._watches:
                watch.check(self.step, final_step, self._bindings, is_begun=final_step == self._budget_step)
            self._budget_step = final_step
        elif self._training_has_changed:
            listed = list_some(list(map(str, self._untrained_changes())))
            raise UsageError(
                f"The run in {self.output_dir} is finished, so it would never train with these settings, "
                f"and nothing was changed:{listed}\n"
                "Raise the budget to go on with them; or choose a new output_dir; or go back to the run's own."
            )

    def _check_shapes(self, shapes: Learner) -> None:  # noqa: B027
        """May refuse a model that does not suit the data, before any file is touched."""

    def _logs(self) -> Mapping[str, Log]:
        """Returns the state that is saved bit by bit."""
        return {}

    def _own_record(self) -> dict[str, Any]:
        """Returns plain data for the checkpoint, which `_start_source` gets back."""
        return {}

    def _wants_save(self) -> bool:
        """May ask for a save at this step, beside those that the settings make due."""
        return False

    def _defaults(self) -> dict[str, Any]:
        """Returns the settings' defaults. A setting that a checkpoint predates is no change while it has its own."""
        parameters = inspect.signature(type(self).__init__).parameters.values()
        return flat_values(RunSettings(SaveSettings(), SnapshotSettings())) | {p.name: p.default for p in parameters}

    def _is_step_named(self, step: int) -> bool:
        """Whether the user has named the step, so that it is saved and kept for good."""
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
            self._folder = RunFolder(path, self._run, resume_from, self._main_curve)
        except OSError as error:
            raise UsageError(f"Cannot open {path}: {error.strerror}. Nothing was changed.") from error
        try:
            self._take_up(self._folder.take_record(), init_checkpoint, resume_from)
        except BaseException:
            self._folder.close()
            raise
        self._why_unusable = None

    def _take_up(self, stored: Checkpoint | None, init_checkpoint: Path | None, resume_from: Path | None) -> None:
        """An initial checkpoint binds nothing but the seed, so a run that failed at once can be put right."""
        seeds = [self._run.random_seed, stored and stored.settings["random_seed"], draw_seed()]
        self.random_seed: int = hosts.gather(next(seed for seed in seeds if isinstance(seed, int)))[0]
        if len(set(hosts.gather(stored and stored.step))) > 1:
            raise UsageError(
                f"The hosts see different checkpoints in {self.output_dir}. Give a folder that all of them share."
            )
        start = {"init_checkpoint": init_checkpoint, "init_prefixes": init_checkpoint and self._run.init_prefixes}
        self._note_settings(start | {"random_seed": self.random_seed, "resume_from": resume_from})
        self._bindings, self._fingerprints = self._monitor.bindings(self), dict(self._data_fingerprints())
        self.changes: list[Change] = []
        self._budget_step = stored.budget_step if stored else None
        self._trained: Learner | None = None
        self._losses: list[LostRows] = []
        self._has_notes_to_write, self._owes_ending, self._has_unsaved_work = True, False, False
        checkpoint = None if stored and stored.is_initial else stored
        has_start = checkpoint is not None or (
            stored is not None and not init_checkpoint and self._keeps_warm_start(stored)
        )
        if stored and has_start:
            self._restore(stored, resume_from if self._folder.is_new_branch else None, init_checkpoint)
        else:
            self._start_afresh(init_checkpoint)
        self._training_has_changed = bool(self._untrained_changes())
        self._learner: Learner = self._devices.place(self._learner)
        if best := self._folder.best_weights:
            best.forget_up_to(last_data_change(self.changes, self._fingerprints))
        self._plan = SavePlan(self._run, self._best_curves, checkpoint)
        if checkpoint:
            self._plan.pin_past_steps(checkpoint, self._folder.kept_steps, self._is_step_named)
        first_arrays = None if has_start or not self._folder.checkpoints else self._arrays(Learner._fields)
        self._start_source(checkpoint)
        if first_arrays:
            self._folder.save_initial(self._run_entries().replace(**first_arrays, **self._own_record()))
        elif self._folder.is_new_branch and self._folder.checkpoints:
            self._folder.start_save(self._make_record(), self._logs())
            self._folder.background.wait()
        hosts.wait_for_all()  # No host may open the folder again before the chief has written.

    def _untrained_changes(self) -> list[Change]:
        """Returns those that bear on training and that no step has had yet, though a save may have recorded them."""
        return of_training(net_changes_at(self.step, self.changes), self._bindings)

    def _note_settings(self, values: Mapping[str, Any]) -> None:
        self._given_values |= values
        self.settings |= describe(values)

    def _keeps_warm_start(self, initial: Checkpoint) -> bool:
        """Any other first weights are made again, since the model's initializer may have been fixed meanwhile."""
        return bool(initial.settings["init_checkpoint"]) and not (
            of_training(find_changes(initial, self._given()), self._bindings)
            or any(mismatches(tree, getattr(initial, section)) for section, tree in self._shapes._asdict().items())
        )

    def _given(self) -> Given:
        return Given(self._given_values, self._defaults(), self._bindings, self._monitor.defaults(self))

    def _fresh_learner(self) -> Learner:
        return self._initialize(derive_key(self.random_seed, "weights"))

    def _start_afresh(self, init_checkpoint: Path | None) -> None:
        self.step, self.epoch = 0, 0
        self._learner = self._fresh_learner()
        if init_checkpoint:
            self._learner = warm_start(self._learner, init_checkpoint, self._run.init_prefixes)

    def _restore(self, checkpoint: Checkpoint, origin: Path | None, init_checkpoint: Path | None) -> None:
        place = origin or self.output_dir
        self._learner = restore_learner(checkpoint, self._shapes, self._fresh_learner, place)
        self.step, self.epoch = checkpoint.step, checkpoint.epoch
        self._note_settings({n: checkpoint.settings[n] for n in OF_THE_START if not (origin and n == "resume_from")})
        new_data = resuming.data_changes(checkpoint, self._fingerprints, self._run.allow_new_data)
        logger.info("Restored step %d from %s.", self.step, place)
        if checkpoint.is_initial:
            return
        if init_checkpoint:
            logger.info("init_checkpoint only starts a new run, so it is not applied now.")
        new_changes = find_changes(checkpoint, self._given()) + new_data
        self.changes = checkpoint.changes + new_changes
        for change in new_changes:
            logger.warning("%s", change)
        resuming.report_inexactness(checkpoint, self.n_devices)
        self._losses = [*checkpoint.losses, *resuming.report_losses(checkpoint)]

    def _save_before_leaving(self) -> None:
        if self._why_unusable is None:
            if self._has_unsaved_work and self._folder.checkpoints:
                self.save()
            self._folder.background.try_again()

    def _train(self, budget: Budget, *, ends_run: bool) -> None:
        drive([Stretch(self, budget, ends_run)])

    def _write_notes(self) -> None:
        if self._has_notes_to_write:
            # The HParams tab shows only the metrics of the folder that holds the settings.
            mode = self._eval_curves[0][0] if self._eval_curves else "train"
            self._folder.write_notes(self._given_values, self._bindings, self.changes, mode)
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
        if best := self._folder.best_weights:
            best.note_evaluation(
                scores, lambda: self._run_entries().replace(**self._arrays(["weights", "model_state"]))
            )
        return scores

    def _start_save(self, with_snapshot: bool = False, is_joint: bool = False) -> None:
        self._settle()
        self._folder.background.wait()
        best_labels = self._plan.note_save(with_snapshot)
        if self._folder.keeps(with_snapshot):
            self._write_notes()
            checkpoint, self._has_unsaved_work = self._make_record(), False
            self._folder.start_save(checkpoint, self._logs(), best_labels, with_snapshot, is_joint)

    def _make_record(self) -> Checkpoint:
        arrays = self._arrays(Learner._fields) | {"source": to_named(self._source_state())}
        return self._run_entries().replace(**arrays, **self._own_record())

    def _run_entries(self) -> Checkpoint:
        checkpoint = Checkpoint(
            traxel_version=__version__,
            libraries=resuming.libraries(),
            step=self.step,
            epoch=self.epoch,
            budget_step=self._budget_step,
            n_devices=self.n_devices,
            settings=dict(self.settings),
            bindings=self._bindings,
            fingerprints=self._fingerprints,
            changes=list(self.changes),
            losses=self._losses,
            network_spec=dict(self._spec()),
            permanent_steps=list(self._plan.permanent_steps),
            best_checkpoints=dict(self._plan.best),
        )
        return self._folder.with_history(checkpoint)

    def _arrays(self, sections: Sequence[str]) -> dict[str, NamedArrays]:
        def copy(learner: Learner) -> dict[str, NamedArrays]:
            return {section: to_named(getattr(learner, section)) for section in sections}

        arrays = copy(self._learner)
        refuse_non_finite(arrays, self.step, lambda: copy(self._fresh_learner()))
        return arrays

    def _require_usable(self) -> None:
        if self._why_unusable:
            raise UsageError(f"This trainer {self._why_unusable}.")
