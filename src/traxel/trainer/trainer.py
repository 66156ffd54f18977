"""The base of every trainer."""

import abc
import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, Self, cast

import jax
from jaxtyping import PRNGKeyArray

from traxel._xla.malloc import keep_scratch_memory
from traxel._xla.switch import is_plain_jax
from traxel.errors import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.jaxboard.run_writer import RunWriter
from traxel.seeds import KeyData, derive_key
from traxel.settings import checks, signatures
from traxel.settings.checks import PathLike
from traxel.settings.constructors import record_arguments
from traxel.settings.describe import describe
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.trainer.callbacks.callback_list import CallbackList
from traxel.trainer.callbacks.layer_histograms import LayerHistograms
from traxel.trainer.callbacks.monitor import Monitor, MonitorCallback
from traxel.trainer.callbacks.states import SavedStates
from traxel.trainer.checkpoint_handler import CheckpointHandler
from traxel.trainer.checkpoints.format.checkpoint import BestScore, Change
from traxel.trainer.distributed import hosts
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.run import Run
from traxel.trainer.running.overrides import enclose_override, overrides
from traxel.trainer.running.stepping import Reporting, UpdateStepping
from traxel.trainer.running.timetable import Timetable
from traxel.trainer.running.together import run_together
from traxel.trainer.running.train_loop import Parts, SaveRequest, TrainLoop
from traxel.trainer.schedules.control import Controls
from traxel.trainer.schedules.decay_watch import DecayWatch
from traxel.trainer.schedules.scheduled import Clock, is_constant
from traxel.trainer.scores import ScoreCurves
from traxel.trainer.settings import Budget, RunSettings
from traxel.trainer.spec import TrainerSpec
from traxel.trainer.starting.arguments import Arguments
from traxel.trainer.starting.initializer import Initializer
from traxel.trainer.starting.notes import notes_of
from traxel.trainer.starting.provenance import Provenance
from traxel.trainer.starting.start import choose_seed
from traxel.trainer.state import Learner, TrainerState
from traxel.trainer.tracking.curves import Curve, evaluated_curves, name_of
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric, check_declared, merge_declared
from traxel.trainer.tracking.overview import Overview
from traxel.trainer.tracking.stock_metrics import OF_A_START, OF_TIMING, UPDATES_PER_SECOND
from traxel.trainer.tracking.summaries import LaterWriter
from traxel.trainer.tracking.totals import Totals

logger = logging.getLogger(__name__)

check_path = checks.optional(checks.path_or_url)


@documented()
@record_arguments
class Trainer(abc.ABC):
    """Restores or initializes a run, then trains, evaluates and saves it. Use it as a context manager.

    It is the base of every trainer. For a new kind of training, implement `init_learner` and `train_step`, and
    optionally `measure`. The constructor ends by calling `reset`, and `run` goes through `train_epoch`, `evaluate` and
    `save`, so any of those can be overridden.

    Args:
      output_dir: The run's folder or URL. If it holds a checkpoint, the run resumes. None writes no files.
      shard_weights: Shards the weights and the optimizer state over the devices, for a model that one cannot hold.

    Attributes:
      step (int): The updates so far; in an RL run, the environment steps.
      epoch (int): The whole epochs so far.
      learner (Learner): The present weights and optimizer state, without a copy. The next update may reuse their
        memory.
      devices (Devices): The device mesh. Its `jit` compiles for it, and its `split_batch` spreads a batch over it.
      settings (dict): The settings as plain data, as `model.pkl` and the HParams tab hold them.
      changes (list[Change]): Every setting that was changed on a resume of this run.
      stop_reason (str | None): Why the run ended before its budget, if it did.
      declared_metrics (list[Metric]): A subclass's own metrics. Settings such as `checkpoint_highest` can name them.
      eval_curves (list): The mode and tag of each metric that such a setting can name.
    """

    declared_metrics: Sequence[Metric] = ()

    # `reset` sets these.
    learner: Learner
    random_seed: int

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        record_arguments(cls)
        # No save may come between an override's call of the base and its end.
        enclose_override(cls, Trainer, "train_epoch", cls._in_train_loop)
        enclose_override(cls, Trainer, "evaluate", cls._saving_afterwards)
        enclose_override(cls, Trainer, "save", cls._without_saving)

    @typed_as(signatures.Trainer)
    @flat_settings
    def __init__(
        self, output_dir: PathLike | None = None, *, shard_weights: bool = False, timetable: Timetable, run: RunSettings
    ) -> None:
        is_plain_jax()  # A wrong value is refused before any folder is made.
        keep_scratch_memory()
        self.step = self.epoch = 0
        self.stop_reason: str | None = None
        self.changes: list[Change] = []
        self.devices = Devices(run.n_devices, True, checks.flag("shard_weights", shard_weights))
        self._output_dir, self._run_settings, self._timetable = check_path("output_dir", output_dir), run, timetable
        self._first_start: tuple[Path | None, Path | None] | None = run.init_checkpoint, run.resume_from
        self._monitor = run.monitor or Monitor()
        self._callbacks = CallbackList(self)
        self._resources = contextlib.ExitStack()
        self._run = Run.nowhere()
        self._train_loop: TrainLoop | None = None
        self._is_closed = self._defers_saves = False
        try:
            self._spec = spec = self._build_spec()
            self._callbacks.add([LayerHistograms(run.histograms_every_n)] if run.histograms_every_n else [])
            self._callbacks.add_users(run.callbacks)
            defaults = self._callbacks.add_defaults(spec.default_callbacks)
            self._callbacks.add([*spec.callbacks, MonitorCallback(self._monitor)])
            users = self._callbacks.named
            self._arguments = Arguments(self, spec.settings, spec.defaults, run, users.values())
            self.settings: dict[str, Any] = describe(self._arguments.values)
            declared = check_declared(self, self.declared_metrics)
            for each in [*users.values(), *defaults]:
                declared += check_declared(each, each.declared_metrics)
            self._score_curves = ScoreCurves(spec.eval_curves, declared, run.saving)
            self.eval_curves = self._score_curves.curves
            self._controls = Controls(self._arguments.values, vars(self), self.eval_curves)
            self._declarations = merge_declared(
                [*spec.metrics, *OF_TIMING, *self._controls.metrics], [*spec.step_metrics, *declared]
            )
            self._overview = Overview(self._declarations)
            self._watches = [DecayWatch(n, x) for n, x in spec.vital_settings.items() if x and not is_constant(x)]
            self._totals = Totals(self.declared_metrics)
            model_name = self.settings.get("model", type(self).__name__)
            self._initializer = Initializer(self.init_learner, self.devices, model_name)
            if overrides(self, Trainer, "get_state") != overrides(self, Trainer, "set_state"):
                raise UsageError(f"{type(self).__name__} has only one of get_state and set_state. Give it both.")
            states = SavedStates({**users, "trainer": self})
            self._handler = CheckpointHandler(self, spec, self._initializer, self.devices, states, self._totals)
            self._check_shapes(self._initializer.shapes)
            self._callbacks.call("on_ready")
            self.reset(self._output_dir)
            if self._first_start:
                raise UsageError(f"{type(self).__name__}.reset has opened no run. Call super().reset in it.")
        except BaseException as error:
            self._leave_after(error)
            self._release()
            raise

    # What a new kind of training gives.

    @abc.abstractmethod
    def init_learner(self, key: PRNGKeyArray) -> Learner:
        """Returns a new run's weights and optimizer state. It must be a pure function, since JAX compiles it.

        Args:
          key (random key): A random key that depends on the run's seed.
        """

    @abc.abstractmethod
    def train_step(self, key: KeyData, clock: Clock) -> Mapping[str, Any] | None:
        """Replaces `learner` by the next one, and returns the step's metrics. It need not wait for the device.

        Args:
          key (random key): A random key that depends on the seed and the step alone.
          clock: Gives `value_at` the present value of a schedule.
        """

    def measure(self, key: KeyData) -> Mapping[str, Any]:
        """Returns what `evaluate` logs for the present weights: numbers, images or text, by tag.

        Args:
          key (random key): A random key for this evaluation. Using it does not change training.
        """
        return {}

    def get_state(self) -> Any:
        """Returns what a resume needs of a subclass's own attributes, as a callback's `get_state` does."""
        return None

    def set_state(self, state: Any) -> None:  # noqa: B027
        """Restores a subclass's own attributes.

        Args:
          state (data): What `get_state` returned when the checkpoint was saved; in a new run, before the first `reset`.
        """

    # The life of a run.

    def reset(self, output_dir: PathLike | EllipsisType | None = ..., init_checkpoint: PathLike | None = None) -> None:
        """Moves to `output_dir`: restores its `model.pkl`, or else initializes. Nothing compiles again.

        What is unsaved is saved first, unless the folder is the same: then the run goes back to its last checkpoint.

        Args:
          output_dir: The run's folder, or None to write no files. By default it is the present one.
          init_checkpoint: A run or checkpoint whose weights a new run starts from.
        """
        self._refuse_while_running("reset")
        if self._is_closed:
            raise UsageError("This trainer is closed. Make a new one.")
        path = self._output_dir if output_dir is ... else check_path("output_dir", output_dir)
        first_init_checkpoint, resume_from = self._first_start or (None, None)
        init_path = check_path("init_checkpoint", init_checkpoint) or first_init_checkpoint
        if not self._run.is_at(path):
            self._save_before_leaving()
        self._open(path, init_path, resume_from)

    def run(self, n_steps: int) -> None:
        """Trains for some more steps, then evaluates, saves and takes a snapshot.

        Args:
          n_steps: How many steps to add. RL rounds up to whole epochs.
        """
        self._refuse_while_running("run")
        self.stop_reason = None
        self.run_until(self.step + checks.check_natural("n_steps", n_steps))

    def run_until(self, steps: int | None = None, n_epochs: int | None = None) -> None:
        """Trains up to a total, then evaluates, saves and takes a snapshot. Use it in a script that should resume.

        With both totals, the first to be reached ends the run. A run that a callback has stopped trains no further.

        Args:
          steps: The total of steps, counting those of earlier starts.
          n_epochs: The total of epochs.
        """
        run_together([self.train_loop(Budget(steps, n_epochs))])

    def train_epoch(self) -> None:
        """Trains to the end of the current epoch, evaluating and saving where either is due.

        Inside `run` it stops short at the budget. The epoch's last save comes after any override has returned.
        """
        self._in_train_loop(lambda: cast(TrainLoop, self._train_loop).train_epoch())

    def evaluate(self) -> dict[str, float]:
        """Evaluates the current weights, logs the result and returns its numbers. The weights stay as they are."""
        callbacks, run = self._callbacks, self._run
        if not callbacks.is_between_steps and callbacks.hook != "on_step_end":
            callbacks.refuse_inside_hook("evaluate", "Call it in on_step_end.")
        run.require_usable()
        self._spec.stepping.flush_metrics()
        measured = self._measure()
        if not measured and self._spec.why_no_evaluation and (callbacks.hook or not self._train_loop):
            raise UsageError(self._spec.why_no_evaluation)
        if self._spec.stepping.pretraining.is_under_way:  # Step 0 is its end, so no curve has a place for this.
            return {tag: value for tag, value in measured.items() if isinstance(value, float)}
        scores: dict[str, float] = {}
        for mode, values in self._score_curves.by_mode(measured).items():
            scores |= {name_of((mode, tag)): number for tag, number in self._log_values(mode, values).items()}
        run.note_unsaved_work(self.learner)
        if measured or self.eval_curves:
            callbacks.call("on_evaluation", self.step, dict(scores), among=callbacks.with_early_stopping_last())
            self._controls.update(self.step, run.summaries)
        self._save_if_due()
        return scores

    def save(self) -> None:
        """Writes `model.pkl` and waits for it, unless the trainer has no folder or saves no checkpoints.

        When `run` calls it, training may go on during the write; see `wait_for_save`. In mid-step, as from a callback,
        it asks for a save at the end of the step.
        """
        self._run.require_usable()
        loop = self._train_loop
        if not self._callbacks.is_between_steps or (loop and loop.is_in_step):
            self._run.checkpoints.plan.is_requested = True
            return
        request = loop and loop.take_save_request()
        with_snapshot, is_joint, waits = request or SaveRequest()
        self._spec.stepping.flush_metrics()
        self._run.check_best_is_unchanged(self.step, self.learner)
        self._run.start_save(self._handler.checkpoint, self._spec.source.logs(), with_snapshot, is_joint)
        if waits:
            self.wait_for_save()
        elif self._handler.lends_memory:
            self._run.checkpoints.wait()
        if request is None:
            hosts.wait_for_all()

    def wait_for_save(self) -> None:
        """Returns once the latest save is in `model.pkl`. An override of `save` that reads the file calls it first."""
        self._run.checkpoints.publish()
        self._run.checkpoints.wait()

    def stop(self, reason: str = "A callback stopped it.") -> None:
        """Ends the run after the current step, with an evaluation and a save.

        Args:
          reason: A sentence that is printed, and kept as `stop_reason`.
        """
        self._run.owes_ending |= not self.stop_reason
        self.stop_reason = str(reason)

    def close(self) -> None:
        """Saves what is unsaved, closes the writers and environments, and frees the folder."""
        try:
            # A host that fails alone would wait for the others for good.
            if hosts.count() == 1 or sys.exception() is None:
                self._save_before_leaving()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not self._is_closed:
            self._leave_after(error)
        self.close()

    def train_loop(self, budget: Budget, one_epoch: Callable[[], object] | None = None) -> TrainLoop:
        """Returns what takes this run to a budget, alone or in step with those of a group."""
        self._refuse_while_running("run")
        self._run.require_usable()
        run, spec = self._run, self._spec
        history, is_stock = run.summaries.history, type(self).__module__.startswith("traxel.")
        points = [history.latest(*curve) for curve in spec.eval_curves or evaluated_curves(history)]

        def measure() -> dict[Curve, Any]:
            by_mode = self._score_curves.by_mode(self._measure())
            return {(mode, tag): value for mode, values in by_mode.items() for tag, value in values.items()}

        def finish() -> None:
            spec.source.finish(run.checkpoints.saved_rows)
            self._score_curves.warn_if_never_logged(run.summaries.history)

        parts = Parts(
            self,
            run,
            self._handler.provenance,
            self._callbacks,
            spec.stepping,
            self._watches,
            clock=self._clock,
            evaluated_step=max((point[0] for point in points if point), default=None),
            is_warm_start=bool(self.settings["init_checkpoint"] or spec.warm_start),
            runs_user_code=bool(self._callbacks.named) or not is_stock,
            prefers_whole_epochs=overrides(self, Trainer, "train_epoch"),
            measure=measure,
            finish=finish,
            attach=lambda loop: setattr(self, "_train_loop", loop),
        )
        return TrainLoop(parts, budget, one_epoch)

    # What a run shows.

    def writer(self, mode: str) -> SummaryWriter:
        """Returns the run's own `SummaryWriter` for a subfolder. Closing it, as a `with` block does, only flushes it.

        Args:
          mode: The subfolder, such as 'train' or a name of your own.
        """

        def current() -> RunWriter:
            (writer := self._run.summaries.writer(mode)).hand_on_to(current)
            return writer

        return cast(SummaryWriter, LaterWriter(current)) if self._first_start else current()

    def log_summary(
        self, values: Mapping[str, Any], mode: str = "train", value_prefix: str = "", stdout: bool = True
    ) -> None:
        """Logs values at the current step. Numbers also go into `history`, arrays become images, and strings text.

        Args:
          values: The values by tag.
          mode: The subfolder to log to, such as 'train' or 'eval'.
          value_prefix: Text to put before each tag.
          stdout: Whether numbers are printed too.
        """
        self._run.require_usable()
        for tag, number in self._log_values(
            mode, {f"{value_prefix}{tag}": value for tag, value in values.items()}
        ).items():
            if stdout:
                logger.info("Step %d: %s %s %.6g", self.step, mode, tag, number)
        self._save_if_due()

    def write_text(self, tag: str, text: str) -> None:
        """Shows a note about this start in TensorBoard's Text tab, exactly as given.

        Args:
          tag: The note's name.
          text: The note, which is not read as Markdown.
        """
        self._run.summaries.write_text(Metric(tag), text)

    def list_metrics(self) -> list[Metric]:
        """Returns the declaration of each curve that this run may log: the stock ones, a subclass's and callbacks'."""
        return list(self._declarations)

    @property
    def history(self) -> History:
        """Every scalar that the run has logged. `history.get(mode, tag)` gives (step, value) pairs."""
        if not self._run.why_unusable and self._callbacks.hook != "on_progress":
            self._spec.stepping.catch_up()
        return self._run.summaries.history

    @property
    def is_in_mid_epoch(self) -> bool:
        """Whether an epoch has begun and not ended, as when a budget or a checkpoint falls inside one."""
        return self._spec.stepping.is_in_mid_epoch

    @property
    def task_to_log(self) -> str | None:
        """In `on_step_begin`: the prefix of the folders of the step's task, in one of its steps of each epoch."""
        return None if self.is_in_mid_epoch else ""

    @property
    def phase_steps(self) -> dict[str, int]:
        """The counters of work that moves no step, such as `imagined`. Each has a folder of curves by its name."""
        return self._spec.source.phase_steps()

    @property
    def best_checkpoints(self) -> dict[str, BestScore]:
        """The `metric`, `value` and `step` of `checkpoints/highest` and `checkpoints/lowest`, if kept."""
        return dict(self._run.checkpoints.plan.best)

    @property
    def output_dir(self) -> Path | None:
        """The run's folder, or None if it writes no files."""
        return self._output_dir

    @property
    def n_devices(self) -> int:
        """How many devices the run trains on."""
        return self.devices.count

    @property
    def state(self) -> TrainerState:
        """A copy of the counters, weights and optimizer state, which stays valid while training goes on."""
        learner, source = jax.tree.map(lambda leaf: leaf.copy(), (self.learner, self._handler.source_state()))
        return TrainerState(self.step, self.epoch, learner, source)

    # The stock trainers override these two.

    def _build_spec(self) -> TrainerSpec:
        """Makes the parts that need `devices`. Whatever must be closed goes into `_resources`."""
        settings = flat_values(self._timetable) | {"shard_weights": self.devices.splits_learner}
        if self._timetable.eval_at is not None and not any(
            overrides(self, Trainer, n) for n in ("measure", "evaluate")
        ):
            raise UsageError(f"eval_at would be ignored, because {type(self).__name__} has no measure. Give it one.")
        stepping = UpdateStepping(self, self._callbacks, self._timetable)
        return TrainerSpec(stepping, settings, metrics=[UPDATES_PER_SECOND])

    def _check_shapes(self, shapes: Learner) -> None:  # noqa: B027
        """May refuse a model that does not suit the data, before any file is touched."""

    def _open(self, path: Path | None, init_checkpoint: Path | None, resume_from: Path | None) -> None:
        settings = dataclasses.replace(
            self._run_settings, saving=self._run_settings.saving.sized(self._initializer.n_bytes)
        )
        failure = "could not open its folder. Call reset with another"
        if (resume_from or (path and settings.saving.should_save_checkpoints)) and not settings.allow_new_data:
            self._spec.source.check_is_resumable()
        self._run.close(failure)
        try:
            self._run, self._output_dir = Run(path, settings, resume_from, self._score_curves.best), path
        except OSError as error:
            raise UsageError(f"Cannot open {path}: {error.strerror}. Nothing was changed.") from error
        self._first_start = None
        try:
            self._start_run(init_checkpoint, resume_from)
        except BaseException:
            self._run.close(failure)
            raise
        self._run.why_unusable = None

    def _start_run(self, init_checkpoint: Path | None, resume_from: Path | None) -> None:
        run, spec, path = self._run, self._spec, self._output_dir
        point = run.take_starting_point()
        run.summaries.declare([*OF_A_START, *self._declarations], self._overview)
        self.random_seed = choose_seed(self._run_settings.random_seed, point, path)
        given = self._arguments.for_start(self.random_seed, init_checkpoint, resume_from, self._monitor)
        provenance = Provenance(path, given, spec.source.fingerprints() if path or resume_from else {}, self.n_devices)
        self.settings, self.changes = provenance.settings, provenance.changes
        place = resume_from if point.is_new_branch else path
        self._handler.start(point, place, provenance, self._run_settings, run.checkpoints)
        chosen = set(self._score_curves.best.by_label.values())
        spec.stepping.start(Reporting(run.summaries, self._totals, self._log_points, chosen))
        run.summaries.hold_notes(functools.partial(notes_of, provenance, self._initializer.shapes))
        hosts.wait_for_all()  # No host may open the folder again before the chief has written.

    def _clock(self) -> Clock:
        return self._controls.clock(self._spec.stepping.pretraining.n_done + self.step, self._run.summaries.history)

    def _log_values(self, mode: str, values: Mapping[str, Any]) -> dict[str, float]:
        """Returns the numbers among the values, which may make this step the best."""
        numbers = self._run.summaries.write_media(mode, self.step, values)
        self._score_curves.check(mode, numbers, self.step, self._callbacks.hook)
        self._log_points(mode, numbers)
        return numbers

    def _log_points(self, mode: str, numbers: Mapping[str, float]) -> None:
        self._run.summaries.log(mode, self.step, numbers)
        scores = {(mode, tag): number for tag, number in numbers.items()}
        # A checkpoint of the start would bind the folder to its settings, so that keeps only its weights.
        is_start = self._train_loop is not None and not (self.step or self._spec.stepping.pretraining.n_done)
        self._run.note_scores(self.step, scores, self.learner, self._handler.for_inference, is_start)

    def _in_train_loop(self, train_epoch: Callable[[], Any]) -> Any:
        """The user's own call gets a train loop for that one epoch."""
        if self._train_loop and not (self._train_loop.is_in_step or self._callbacks.hook):
            return train_epoch()
        self._refuse_while_running("train_epoch")
        self.stop_reason, results = None, [None]
        run_together([self.train_loop(Budget(n_epochs=self.epoch + 1), lambda: results.append(train_epoch()))])
        return results[-1]

    def _without_saving(self, call: Callable[[], Any]) -> Any:
        outer, self._defers_saves = self._defers_saves, True
        try:
            return call()
        finally:
            self._defers_saves = outer

    def _saving_afterwards(self, call: Callable[[], Any]) -> Any:
        result = self._without_saving(call)
        self._save_if_due()
        return result

    def _save_if_due(self) -> None:
        """A train loop sees to that itself."""
        is_free = self._callbacks.is_between_steps and not (self._train_loop or self._defers_saves)
        if is_free and self._run.checkpoints.plan.is_due:
            self.save()

    def _refuse_while_running(self, method: str) -> None:
        self._callbacks.refuse_inside_hook(method)
        if self._train_loop:
            raise UsageError(f"{method} cannot be called while the trainer is running. Call it between runs.")

    def _measure(self) -> Mapping[str, Any]:
        return self._callbacks.run("measure", self.measure, derive_key(self.random_seed, "evaluation", self.step))

    def _save_before_leaving(self) -> None:
        if not self._run.why_unusable:
            if self._run.has_unsaved_work and self._run.checkpoints.saves_checkpoints:
                self.save()
            self._run.checkpoints.retry_failed_writes()

    def _leave_after(self, error: BaseException) -> None:
        """The last checkpoint stands."""
        self._run.why_unusable = "has failed"
        if isinstance(error, UsageError):
            self._run.withdraw_start()

    def _release(self) -> None:
        self._is_closed = True
        with self._resources:
            self._run.close("is closed. Make a new one")
