"""The supervised trainer."""

import inspect
import math
import time
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError, non_finite_error
from traxel.models.adapters import as_model, instantiate
from traxel.models.blueprints import blueprint_of
from traxel.models.contract import Tree
from traxel.seeds import KeyData, derive_key
from traxel.settings import checks
from traxel.settings.flat import flat_settings
from traxel.supervised import steps
from traxel.supervised.inputs import Batch, Examples
from traxel.supervised.metrics import TAKE_CLASS_LABELS, Metric
from traxel.supervised.tasks import EvalTask, TrainTask
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.devices import as_key
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.settings import RunSettings
from traxel.trainer.state import Learner
from traxel.trainer.trainer import PathLike, Trainer

_DEFAULT_LEARNING_RATE = 1e-3


class Loop(Trainer):
    """Trains a model on labelled data. A step is one update.

    Args:
      model: A Flax module or a `Model`, or a function that returns one.
      tasks: The `TrainTask`.
      eval_tasks: The `EvalTask`, if any.
      output_dir: The run's folder, or None to write no files.
      eval_frequency: The steps in an epoch. Each epoch ends with a report and an evaluation.
      **settings: The fields of `RunSettings` and `SaveSettings`.
    """

    @flat_settings
    def __init__(
        self,
        model: Any,
        tasks: TrainTask,
        eval_tasks: EvalTask | None = None,
        output_dir: PathLike | None = None,
        *,
        eval_frequency: int = 100,
        run: RunSettings,
    ) -> None:
        super().__init__(run)
        module = instantiate("model", model)
        self._model = as_model(module)
        self._task = task = _lone_task("tasks", tasks, TrainTask)
        self._eval_task = None if eval_tasks is None else _lone_task("eval_tasks", eval_tasks, EvalTask)
        self._train_set = Examples("the training data", task.labeled_data)
        self._eval_set = self._eval_task and Examples("the evaluation data", self._eval_task.labeled_data)
        self._epoch_length = checks.check_count("eval_frequency", eval_frequency)
        if task.batch_size % self.n_devices:
            raise UsageError(
                f"batch_size {task.batch_size} does not divide over {self.n_devices} devices. "
                f"Use {self._fill_devices(task.batch_size)}, or set n_devices."
            )
        self._optimizer = Optimizer(task.optimizer, task.learning_rate, _DEFAULT_LEARNING_RATE)
        self._update = self._devices.jit(self._update_on_devices, donate_argnums=0)
        self._measure = self._devices.jit(self._measure_on_devices)
        self._launch(
            output_dir,
            settings={
                "model": module,
                "loss_fn": task.loss_fn,
                "optimizer": task.optimizer,
                "learning_rate": self._optimizer.learning_rate,
                "batch_size": task.batch_size,
                "n_examples": len(self._train_set),
                "eval_frequency": self._epoch_length,
            },
            blueprint={
                "kind": "model",
                "network": blueprint_of(module),
                "example": self._blank_inputs(),
            },
            learning_rate=self._optimizer.learning_rate,
            eval_tags=[f"metrics/{name}" for name in self._eval_task.metrics] if self._eval_task else [],
            eval_every_n=1,
        )

    def _init_learner(self, key: PRNGKeyArray) -> Learner:
        return steps.init_learner(self._model, self._optimizer, key, self._blank_inputs())

    def _blank_inputs(self) -> Tree:
        return jax.tree.map(lambda leaf: np.zeros_like(leaf[:1]), self._train_set.all.inputs)

    def _update_on_devices(
        self, learner: Learner, batch: Batch, key: KeyData, step: Array, starts_epoch: Array
    ) -> Learner:
        batch = self._devices.split_batch(batch)
        loss_fn = self._task.loss_fn
        return steps.update(
            self._model, self._optimizer, loss_fn, learner, batch, as_key(key), step, starts_epoch
        )

    def _measure_on_devices(self, learner: Learner, batch: Batch, key: KeyData) -> Tree:
        assert self._eval_task is not None
        batch = self._devices.split_batch(batch)
        return steps.measure(self._model, self._eval_task.metrics, learner, batch, as_key(key))

    def _check_shapes(self, shapes: Learner) -> None:
        key = derive_key(0, "shapes")
        batch = self._train_set.shuffled_batch(0, 0, self._task.batch_size)
        jax.eval_shape(self._update, shapes, batch, key, np.int32(0), np.True_)
        self._check_labels(shapes, self._train_set, [self._task.loss_fn])
        if self._eval_task and self._eval_set:
            expected, given = (
                jax.tree.map(lambda x: x.shape[1:], s.all.inputs) for s in (self._train_set, self._eval_set)
            )
            if given != expected:
                raise UsageError(
                    f"Evaluation inputs have shape {given}, but training inputs have {expected}."
                )
            jax.eval_shape(self._measure, shapes, next(self._eval_batches()), key)
            self._check_labels(shapes, self._eval_set, self._eval_task.metrics.values())

    def _check_labels(self, shapes: Learner, examples: Examples, metrics: Iterable[Metric]) -> None:
        """Compiled code cannot raise, and would give a label that is out of range a loss of 0."""
        if not any(inspect.unwrap(metric) in TAKE_CLASS_LABELS for metric in metrics):
            return
        n_classes = jax.eval_shape(
            lambda learner, inputs: self._model.apply(*learner[:2], inputs, jax.random.key(0), False)[0],
            *(shapes, examples.take(np.arange(1)).inputs),
        ).shape[-1]
        _, labels, weights = examples.all
        counts = np.expand_dims(weights > 0, tuple(range(weights.ndim, labels.ndim)))
        if len(wrong := np.argwhere(((labels < 0) | (labels >= n_classes)) & counts)):
            raise UsageError(
                f"Example {wrong[0, 0]} of {examples.name} has label {labels[tuple(wrong[0])]}, but the model "
                f"has {n_classes} outputs. Number the classes from 0, and give the last layer one for each."
            )

    def _start_source(self, record: Record | None) -> None:
        self._position = int(record["source"]["position"]) if record else 0
        self._timed_since: tuple[int, float] | None = None

    def _source_state(self) -> Tree:
        return {"position": np.int64(self._position)}

    def _advance(self) -> None:
        self._timed_since = self._timed_since or (self.step, time.perf_counter())
        batch = self._train_set.shuffled_batch(self.random_seed, self._position, self._task.batch_size)
        key = derive_key(self.random_seed, "update", self.step)
        starts_epoch = np.bool_(self.step % self._epoch_length == 0)
        self._learner = self._update(self._learner, batch, key, np.int32(self.step), starts_epoch)
        self._position += self._task.batch_size
        self.step += 1
        if self.step % self._epoch_length == 0:
            self.epoch += 1
            self._settle()

    def _settle(self, *, ends_run: bool = False) -> None:
        if self._timed_since is None:
            return
        tally: steps.Tally = jax.device_get(self._learner.extras)
        if tally.first_non_finite_step:
            raise non_finite_error("the loss", int(tally.first_non_finite_step), "Try a lower learning rate.")
        if ends_run or self.step % self._epoch_length == 0:
            self._report(tally, *self._timed_since)
            self._timed_since = None

    def _report(self, tally: steps.Tally, start_step: int, start_time: float) -> None:
        seconds = time.perf_counter() - start_time
        metrics = {tag: float(value) for tag, value in tally.latest.items()}
        if tally.weight_total:
            metrics["metrics/loss"] = float(tally.loss_total / tally.weight_total)
        summaries = self._folder.summaries
        summaries.log("train", self.step, metrics)
        summaries.log_timing(
            "train", "training/steps per second", self.step, (self.step - start_step) / seconds
        )
        summaries.log_timing("timing", "timing/epoch", self.step, seconds)

    def _step_after_epochs(self, n_epochs: int) -> int:
        return (self.step // self._epoch_length + n_epochs) * self._epoch_length

    def _round_up(self, step: int) -> int:
        return step

    def _evaluate(self) -> dict[str, float]:
        if self._eval_task is None:
            raise UsageError("There is nothing to evaluate. Give the loop an EvalTask.")
        key = derive_key(self.random_seed, "evaluation", self.step)
        batches = jax.device_get([self._measure(self._learner, batch, key) for batch in self._eval_batches()])
        totals = {name: np.sum([b[name] for b in batches], axis=0, dtype=np.float64) for name in batches[0]}
        return {f"metrics/{name}": float(total / weight) for name, (total, weight) in totals.items()}

    def _eval_batches(self) -> Any:
        assert self._eval_task is not None
        assert self._eval_set is not None
        return self._eval_set.one_pass(
            self._fill_devices(min(self._eval_task.batch_size, len(self._eval_set)))
        )

    def _fill_devices(self, batch_size: int) -> int:
        return math.ceil(batch_size / self.n_devices) * self.n_devices


def _lone_task(name: str, tasks: Any, kind: type) -> Any:
    task = tasks[0] if isinstance(tasks, list | tuple) and len(tasks) == 1 else tasks
    if not isinstance(task, kind):
        raise UsageError(f"{name} must be one {kind.__name__}, but is a {type(task).__name__}.")
    return task
