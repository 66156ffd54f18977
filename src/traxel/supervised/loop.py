"""The supervised trainer."""

import time
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError, non_finite_error
from traxel.models.adapters import as_model, instantiate
from traxel.models.contract import Tree
from traxel.seeds import KeyData, derive_key
from traxel.settings import checks
from traxel.settings.flat import flat_settings
from traxel.supervised import steps
from traxel.supervised.evaluation import Evaluation
from traxel.supervised.inputs import Batch, Examples
from traxel.supervised.metrics import check_label_range
from traxel.supervised.tasks import EvalTask, TrainTask
from traxel.trainer.blueprints import blueprint_of
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.devices import as_key
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.settings import Budget, RunSettings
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
        self._train_set = Examples("the training data", task.labeled_data)
        self._evaluation = None
        if eval_tasks is not None:
            self._evaluation = Evaluation(self._model, _lone_task("eval_tasks", eval_tasks, EvalTask), self._devices)
        self._epoch_length = checks.check_count("eval_frequency", eval_frequency)
        if task.batch_size % self.n_devices:
            raise UsageError(
                f"batch_size {task.batch_size} does not divide over {self.n_devices} devices. "
                f"Use a multiple of {self.n_devices}, or set n_devices."
            )
        self._optimizer = Optimizer(task.optimizer, task.learning_rate, _DEFAULT_LEARNING_RATE)
        self._update = self._devices.jit(self._update_on_devices, donate_argnums=0)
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
            blueprint=lambda: {
                "kind": "model",
                "network": blueprint_of(module, self._train_set.blank_inputs()),
                "example": self._train_set.blank_inputs(),
            },
            vital_settings={"The learning rate": self._optimizer.learning_rate},
            eval_tags=self._evaluation.tags if self._evaluation else [],
            eval_every_n=1,
        )

    def _init_learner(self, key: PRNGKeyArray) -> Learner:
        return steps.init_learner(self._model, self._optimizer, key, self._train_set.blank_inputs())

    def _update_on_devices(
        self, learner: Learner, batch: Batch, key: KeyData, step: Array, starts_epoch: Array
    ) -> Learner:
        batch = self._devices.split_batch(batch)
        loss_fn = self._task.loss_fn
        return steps.update(self._model, self._optimizer, loss_fn, learner, batch, as_key(key), step, starts_epoch)

    def _check_shapes(self, shapes: Learner) -> None:
        def predict(learner: Learner) -> Tree:
            inputs = self._train_set.blank_inputs()
            return self._model.apply(learner.weights, learner.model_state, inputs, jax.random.key(0), False)[0]

        batch = self._train_set.shuffled_batch(0, 0, self._task.batch_size)
        jax.eval_shape(self._update, shapes, batch, derive_key(0, "shapes"), np.int32(0), np.True_)
        outputs = jax.eval_shape(predict, shapes)
        check_label_range(self._train_set, [self._task.loss_fn], outputs)
        if self._evaluation:
            self._evaluation.check(shapes, self._train_set.blank_inputs(), outputs)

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
            raise non_finite_error(
                "the loss",
                int(tally.first_non_finite_step),
                "Try a lower learning rate, and check that the targets suit the loss.",
            )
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
        summaries.log_timing("train", "training/steps per second", self.step, (self.step - start_step) / seconds)
        summaries.log_timing("timing", "timing/epoch", self.step, seconds)

    def _final_step(self, budget: Budget) -> int:
        ends = [budget.steps]
        if budget.n_epochs is not None:
            ends.append((self.step // self._epoch_length + budget.n_epochs - self.epoch) * self._epoch_length)
        return min(end for end in ends if end is not None)

    def _evaluate(self) -> dict[str, float]:
        if self._evaluation is None:
            raise UsageError("There is nothing to evaluate. Give the loop an EvalTask.")
        metrics = self._evaluation.run(self._learner, derive_key(self.random_seed, "evaluation", self.step))
        # Other metrics may be undefined without anything being wrong.
        if not np.isfinite(metrics.get("metrics/loss", 0)):
            raise non_finite_error("the evaluation loss", self.step, "Try a lower learning rate, and check the data.")
        return metrics


def _lone_task(name: str, tasks: Any, kind: type) -> Any:
    task = tasks[0] if isinstance(tasks, list | tuple) and len(tasks) == 1 else tasks
    if not isinstance(task, kind):
        raise UsageError(f"{name} must be one {kind.__name__}, but is a {type(task).__name__}.")
    return task
