"""The supervised trainer."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, cast

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError, non_finite_error
from traxel.jaxboard import SummaryWriter
from traxel.models.adapters import as_model, instantiate
from traxel.models.language_model import LanguageModel
from traxel.models.model import Tree
from traxel.seeds import derive_key
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.settings.flat import flat_settings, flat_values
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.data.labeled_data import open_examples
from traxel.supervised.data.sources.column_order import in_order
from traxel.supervised.data.sources.rows import without_frames
from traxel.supervised.evaluation import open_evaluations
from traxel.supervised.model_check import ModelCheck
from traxel.supervised.task_runner import TaskRunner, largest_rate, named_data
from traxel.supervised.tasks import EvalTask, TrainTask, by_prefix
from traxel.supervised.timetable import Timetable, includes
from traxel.supervised.trained.model import model_spec
from traxel.trainer.callbacks.callback_list import CallbackSet, LaterWriter
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import replaced_by_name
from traxel.trainer.settings import Budget, RunSettings
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import LOSS, Scores, name_of
from traxel.trainer.trainer import Trainer

logger = logging.getLogger(__name__)


class Loop(Trainer):
    """Trains a model on labelled data. A step is one update, on one task.

    Args:
      model: A Flax or Equinox module or an (init, apply) pair, or a function that returns one, from a key or nothing.
      tasks: A `TrainTask` or a list of them. The model is initialized on the first one's inputs.
      eval_tasks: An `EvalTask` or a list of them, if any.
      output_dir: The run's folder, or None to write no files.
      callbacks: `TrainingStepCallback`s, or their classes.
      shard_weights: Splits the weights and the optimizer's state over the devices, for a model that one cannot hold.
      **settings: The fields of `Timetable`, `RunSettings` and `SaveSettings`.

    Attributes:
      model: The module, which holds no weights.
      tasks, eval_tasks: As lists.
      eval_curves: The folder and tag of each metric that evaluation gives.
    """

    @flat_settings
    def __init__(
        self,
        model: Any,
        tasks: TrainTask | list[TrainTask],
        eval_tasks: EvalTask | list[EvalTask] | None = None,
        output_dir: PathLike | None = None,
        *,
        callbacks: Any = (),
        shard_weights: bool = False,
        timetable: Timetable,
        run: RunSettings,
    ) -> None:
        super().__init__(run, checks.flag("shard_weights", shard_weights))
        self._timetable, self._epoch_length = timetable, timetable.eval_frequency
        self._hook: str | None = None
        self._is_save_asked = False
        training, evaluating = by_prefix("tasks", tasks, TrainTask), by_prefix("eval_tasks", eval_tasks, EvalTask)
        self.tasks, self.eval_tasks = list(training.values()), list(evaluating.values())
        if not training:
            raise UsageError("tasks is empty, so there is nothing to train on. Give a TrainTask.")
        sets: list[Examples] = []
        for prefix, task in training.items():
            sets.append(
                open_examples(named_data("training", prefix), task.labeled_data, sets[0].columns if sets else None)
            )
        examples = sets[0]
        self.model = examples.description.completed(instantiate("model", model))
        adapted = as_model(self.model)
        self._runners = [
            TaskRunner(index, prefix, task, sets[index], self.model, self._devices, self._epoch_length)
            for index, (prefix, task) in enumerate(training.items())
        ]
        for runner in self._runners:
            self._resources.callback(runner.close)
        self._model_check = ModelCheck(self.model, adapted, jax.tree.map(np.zeros_like, examples.first.inputs))
        self._model_check.check_example_can_be_saved()
        self._evaluations = open_evaluations(
            adapted, evaluating, self._runners, self._devices, timetable.train_sample_size
        )
        self._sets = {each.name: each for each in [*sets, *(part.examples for part in self._evaluations.values())]}
        self._random_sets = " and ".join(name for name, each in self._sets.items() if each.is_random)
        self.eval_curves = [
            (folder, f"metrics/{name}") for folder, each in self._evaluations.items() for name in each.task.metrics
        ]
        if timetable.eval_at is not None and not self.eval_curves:
            raise UsageError("eval_at would be ignored, because there is nothing to evaluate. Give an EvalTask.")
        self._predict, self._norm = self._devices.jit(self._model_check.predict), self._devices.jit(optax.tree.norm)
        with self._inside("__init__"):
            self._callbacks = CallbackSet(callbacks, self)
        self._launch(
            output_dir,
            settings={
                "model": self.model,
                **{name: value for runner in self._runners for name, value in runner.settings.items()},
                **flat_values(timetable),
                "shard_weights": shard_weights,
                "callbacks": [callback.settings() for callback in self._callbacks],
            },
            spec=lambda: model_spec(self.model, self._model_check.example, examples, self.tasks[0].loss_fn),
            vital_settings={"The learning rate": largest_rate(self._runners)},
            eval_curves=self.eval_curves,
            eval_every_n=1,
        )

    @property
    def weights(self) -> Tree:
        """The current weights, without a copy. The next update reuses their memory."""
        return self._learner.weights

    @property
    def model_state(self) -> Tree:
        """The same for what gradients do not train."""
        return self._learner.model_state

    def predict(self, inputs: Tree) -> Tree:
        """Returns the outputs for a batch, from the current weights and in evaluation mode."""
        self._require_usable()
        inputs = without_frames(
            in_order("the inputs", inputs, self._runners[0].examples.columns), self._model_check.example
        )
        return jax.device_get(self._predict(Learner(self.weights, self._learner.model_state, ()), inputs))

    def update_weights_and_state(self, weights: Tree = None, state: Tree = None) -> None:
        """Replaces some or all of them. Each is a tree like the loop's own, or a dict by names."""
        self._require_usable()
        changed = {
            section: replaced_by_name(getattr(self._learner, section), new)
            for section, new in [("weights", weights), ("model_state", state)]
            if new is not None
        }
        self._learner = self._devices.place(self._learner._replace(**changed))

    def stop(self, reason: str = "A callback stopped it.") -> None:
        """Ends the run after the current step, with an evaluation and a save."""
        self.stop_reason = str(reason)

    def save(self) -> None:
        """From a callback in mid-step, the save waits for the end of the step."""
        if self._hook not in (None, "on_run_end"):
            self._is_save_asked = True
        else:
            super().save()

    def evaluate(self) -> dict[str, float]:
        self._refuse_inside("evaluate", but="on_step_end")
        scores = super().evaluate()
        if self._hook is None and self._wants_save():
            self.save()
        return scores

    def reset(self, output_dir: PathLike | EllipsisType | None = ..., init_checkpoint: PathLike | None = None) -> None:
        self._refuse_inside("reset")
        super().reset(output_dir, init_checkpoint)

    def writer(self, mode: str) -> SummaryWriter:
        current = functools.partial(super().writer, mode)
        return cast(SummaryWriter, LaterWriter(current)) if self._hook in ("__init__", "on_ready") else current()

    def _open(self, path: Path | None, init_checkpoint: Path | None, resume_from: Path | None) -> None:
        is_resumable = resume_from or (path and self._run.saving.should_save_checkpoints)
        if self._random_sets and is_resumable and not self._run.allow_new_data:
            raise UsageError(
                f"The examples of {self._random_sets} differ each time they are read, so the run could not resume "
                "exactly. Move what is random into a Pipeline's augment, or accept that with allow_new_data=True."
            )
        super()._open(path, init_checkpoint, resume_from)

    def _init_learner(self, key: PRNGKeyArray) -> Learner:
        with self._runners[0].examples.suspecting_batches():
            weights, model_state = self._model_check.model.init(key, self._model_check.example)
        model_state = self._runners[0].examples.description.fitted(self.model, model_state)
        slots = tuple(runner.optimizer.init(weights, model_state) for runner in self._runners)
        return Learner(weights, model_state, slots, tuple(runner.descent.empty_tally() for runner in self._runners))

    def _check_shapes(self, shapes: Learner) -> None:
        for part in [*self._runners, *self._evaluations.values()]:
            part.check(self._model_check, shapes)  # type: ignore[attr-defined]
        if self._runners[0].examples.description.codec and not isinstance(self.model, LanguageModel):
            self._model_check.check_is_causal(self._initialize(derive_key(0, "weights")))
        self._call("on_ready")

    def _start_source(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self._check_resumed_data(checkpoint)
        for index, runner in enumerate(self._runners):
            runner.start(self.random_seed, int(checkpoint.source.get(f"positions/{index}", 0)) if checkpoint else 0)
        self._callbacks.restore(checkpoint.callbacks if checkpoint else {})
        self.stop_reason = checkpoint.stop_reason if checkpoint and not self._training_has_changed else None
        self._timed_since: tuple[int, float] | None = None

    def _check_resumed_data(self, checkpoint: Checkpoint) -> None:
        for runner in () if checkpoint.fingerprints or self._run.allow_new_data else self._runners:
            # Of its data, an older checkpoint knows only the size.
            n_now = runner.examples.n_examples
            if (n_before := checkpoint.settings.get(f"{runner.prefix}n_examples", n_now)) != n_now:
                raise UsageError(
                    f"The run was saved with {n_before} examples in {runner.examples.name}, which now has {n_now}. "
                    "Give the data that it had; or choose a new output_dir; or set allow_new_data=True to go on."
                )
        if self._random_sets:
            logger.warning("The resume is inexact: the examples of %s differ at each reading.", self._random_sets)

    def _source_state(self) -> Tree:
        return {"positions": [np.int64(runner.position) for runner in self._runners]}

    def _own_record(self) -> dict[str, Any]:
        return {"callbacks": self._callbacks.states(), "stop_reason": self.stop_reason}

    def _train(self, budget: Budget, *, ends_run: bool) -> None:
        self._refuse_inside("run")
        try:
            super()._train(budget, ends_run=ends_run)
        finally:
            self._call("on_run_end")

    def _advance(self) -> None:
        self._timed_since = self._timed_since or (self.step, time.perf_counter())
        n_done, clock = self.step, self._clock()
        self.step += 1
        called = [callback for callback in self._callbacks if callback.call_at(self.step)]
        self._call("on_step_begin", self.step, among=called)
        runner = self._runners[self._timetable.task_at(self.step, len(self._runners))]
        self._learner = runner.update(self._learner, derive_key(self.random_seed, "update", n_done), n_done, clock)
        if self.step % self._epoch_length == 0:
            self.epoch += 1
            self._settle()
        self._call("on_step_end", self.step, among=called)
        self._agree_on_stopping()

    def _settle(self, *, ends_run: bool = False) -> None:
        if self._timed_since is None:
            return
        is_due = ends_run or self.step % self._epoch_length == 0
        tallies, norm = jax.device_get((self._learner.extras, self._norm(self.weights) if is_due else 0))
        epoch_start = (self.step - 1) // self._epoch_length * self._epoch_length
        reports = {
            f"{r.prefix}train": r.report(tally, epoch_start) for r, tally in zip(self._runners, tallies, strict=True)
        }
        if is_due:
            self._report(
                {folder: report for folder, report in reports.items() if report}, float(norm), *self._timed_since
            )
            self._timed_since = None

    def _report(self, reports: Mapping[str, dict[str, float]], norm: float, start_step: int, start_time: float) -> None:
        seconds, summaries = time.perf_counter() - start_time, self._folder.summaries
        for folder, metrics in reports.items():
            summaries.log(folder, self.step, metrics | {"training/weights_l2": norm})
            summaries.write_scalar(folder, "training/steps per second", self.step, (self.step - start_step) / seconds)
        summaries.write_scalar("timing", "timing/epoch", self.step, seconds)

    def _final_step(self, budget: Budget) -> int:
        ends = [budget.steps]
        if budget.n_epochs is not None:
            ends.append((self.step // self._epoch_length + budget.n_epochs - self.epoch) * self._epoch_length)
        return min(end for end in ends if end is not None)

    def _is_evaluation_due(self, ended_epoch: int | None) -> bool:
        return bool(ended_epoch) if self._timetable.eval_at is None else includes(self._timetable.eval_at, self.step)

    def _wants_save(self) -> bool:
        is_asked, self._is_save_asked = self._is_save_asked, False
        return is_asked

    def _defaults(self) -> dict[str, Any]:
        fields = dataclasses.fields(TrainTask)
        return super()._defaults() | {f"{r.prefix}{f.name}": f.default for r in self._runners for f in fields}

    def _is_step_named(self, step: int) -> bool:
        return includes(self._timetable.checkpoint_at, step)

    def _data_fingerprints(self) -> Mapping[str, str]:
        is_compared = self.output_dir or self._run.resume_from
        return {name: examples.fingerprint for name, examples in self._sets.items() if is_compared}

    def _evaluate(self) -> Scores:
        if not self._evaluations:
            raise UsageError("There is nothing to evaluate. Give the loop an EvalTask.")
        key = derive_key(self.random_seed, "evaluation", self.step)
        scores = {
            (folder, f"metrics/{name}"): mean
            for folder, evaluation in self._evaluations.items()
            for name, mean in evaluation.run(self._learner, key).metrics.items()
        }
        # Other metrics may be undefined without anything being wrong.
        if not np.isfinite([mean for (_, tag), mean in scores.items() if tag == LOSS]).all():
            raise non_finite_error("the evaluation loss", self.step, "Try a lower learning rate, and check the data.")
        return scores

    def _evaluate_and_log(self) -> Scores:
        scores = super()._evaluate_and_log()
        self._call("on_evaluation", self.step, {name_of(curve): mean for curve, mean in scores.items()})
        self._agree_on_stopping()
        return scores

    def _agree_on_stopping(self) -> None:
        """A callback may stop on one host alone."""
        if any(self._callbacks) and hosts.any_says(bool(self.stop_reason))[0]:
            self.stop_reason = next(filter(None, hosts.gather(self.stop_reason)))

    def _call(self, hook: str, *arguments: Any, among: Any = None) -> None:
        for callback in self._callbacks if among is None else among:
            with self._inside(hook):
                getattr(callback, hook)(*arguments)

    @contextlib.contextmanager
    def _inside(self, hook: str) -> Iterator[None]:
        outer, self._hook = self._hook, hook
        try:
            yield
        finally:
            self._hook = outer

    def _refuse_inside(self, method: str, but: str | None = None) -> None:
        if self._hook not in (None, but):
            raise UsageError(
                f"A callback's {self._hook} cannot call {method}. Call it {f'in {but}' if but else 'between runs'}."
            )
