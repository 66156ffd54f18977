"""The supervised trainer."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError, non_finite_error
from traxel.models import Transformer
from traxel.models.adapters import as_model, instantiate
from traxel.models.model import Tree
from traxel.models.sequence.language_model import LanguageModel
from traxel.seeds import KeyData
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.supervised.averaging import Averaging
from traxel.supervised.data.described import description_of
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.data.labeled_data import Expected, open_examples
from traxel.supervised.data.sources.column_order import in_order
from traxel.supervised.data.sources.rows import without_frames
from traxel.supervised.decoding.evaluation import SHOWN
from traxel.supervised.evaluation import EVALUATION_SECONDS, evaluation_metric, open_evaluations
from traxel.supervised.metrics.confusion_picture import draw_confusion
from traxel.supervised.metrics.whole_set import is_matrix
from traxel.supervised.model_check import ModelCheck
from traxel.supervised.source import TaskSource
from traxel.supervised.task_runner import WEIGHTS_L2, TaskRunner, largest_rate, named_data
from traxel.supervised.tasks import EvalTask, TrainTask, by_prefix
from traxel.supervised.timetable import TaskTimetable
from traxel.supervised.trained.spec import model_spec
from traxel.trainer.named_arrays import replaced_by_name
from traxel.trainer.running.stepping import Points, UpdateStepping
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.settings import RunSettings
from traxel.trainer.spec import TrainerSpec
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import LOSS, is_evaluated, name_of
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.timing import working_seconds
from traxel.trainer.trainer import Trainer


@documented()
class Loop(Trainer):
    """Trains a model on labelled data. A step is one update, on one task.

    Args:
      model (module | Callable): A Flax or Equinox module or an `(init, apply)` pair, or a function that returns one,
        from a key or from nothing.
      tasks: What to train on. The model is initialized on the first task's inputs.
      eval_tasks: What to evaluate on, if anything.
      ema_decay: Keeps an exponential moving average (EMA) of the weights with this decay, such as 0.999. The average is
        what `weights` gives, and what is evaluated, loaded and exported.
    """

    @typed_as(signatures.Loop)
    @flat_settings
    def __init__(
        self,
        model: Any,
        tasks: TrainTask | list[TrainTask],
        eval_tasks: EvalTask | list[EvalTask] | None = None,
        output_dir: PathLike | None = None,
        *,
        shard_weights: bool = False,
        ema_decay: float | None = None,
        timetable: TaskTimetable,
        run: RunSettings,
    ) -> None:
        self._training, self._evaluating = (
            by_prefix("tasks", tasks, TrainTask),
            by_prefix("eval_tasks", eval_tasks, EvalTask),
        )
        self.tasks, self.eval_tasks = list(self._training.values()), list(self._evaluating.values())
        if not self.tasks:
            raise UsageError("tasks is empty, so there is nothing to train on. Give a TrainTask.")
        self._given_model, self._task_timetable, self._ema_decay = model, timetable, ema_decay
        self._task_at = functools.lru_cache(1)(functools.partial(timetable.task_at, n_tasks=len(self.tasks)))
        self._latest_epochs: dict[int, int] = {}  # In which each task has had a step.
        super().__init__(output_dir, shard_weights=shard_weights, **flat_values(run))

    @property
    def weights(self) -> Tree:
        """The current weights, without a copy. The next update reuses their memory."""
        return self.learner.weights

    @property
    def model_state(self) -> Tree:
        """The arrays that gradients do not train, such as batch norm's statistics, without a copy."""
        return self.learner.model_state

    @property
    def task_to_log(self) -> str | None:
        """That is a task's last step. With `which_task` it is the first, since looking ahead would call that."""
        timetable, index = self._task_timetable, self._task_at(self.step)
        is_last = -self.step % timetable.eval_frequency < len(self._runners)
        is_chosen = self._latest_epochs.get(index) != self.epoch if timetable.which_task else is_last
        return self._runners[index].prefix if is_chosen else None

    def predict(self, inputs: Tree) -> Tree:
        """Returns the outputs for a batch, from the current weights and in evaluation mode.

        Args:
          inputs (array | pytree): A batch of inputs.
        """
        self._run.require_usable()
        inputs = without_frames(
            in_order("the inputs", inputs, self._runners[0].examples.columns), self._model_check.example
        )
        return jax.device_get(self._predict(Learner(self.weights, self.model_state, ()), inputs))

    def update_weights_and_state(self, weights: Tree = None, state: Tree = None) -> None:
        """Replaces some or all of the model's arrays.

        Args:
          weights (pytree | None): New weights, as a tree like the loop's own or as a dict by name.
          state (pytree | None): New model state, in the same forms.
        """
        self._run.require_usable()
        changed = {
            section: replaced_by_name(getattr(self.learner, section), new)
            for section, new in [("weights", weights), ("model_state", state)]
            if new is not None
        }
        if self._averaging and weights is not None:
            trained = jax.tree.map(np.array, replaced_by_name(self.learner.slots[-1], weights))
            changed["slots"] = (*self.learner.slots[:-1], trained)
        self.learner = self.devices.place(self.learner._replace(**changed))

    def init_learner(self, key: PRNGKeyArray) -> Learner:
        with self._runners[0].examples.suspecting_batches():
            weights, model_state = self._model_check.model.init(key, self._model_check.example)
        model_state = self._runners[0].examples.description.fitted(self.model, model_state)
        slots = tuple(runner.optimizer.init(weights, model_state) for runner in self._runners)
        learner = Learner(weights, model_state, slots, tuple(runner.descent.empty_tally() for runner in self._runners))
        return self._averaging.init(learner) if self._averaging else learner

    def train_step(self, key: KeyData, clock: Clock) -> Mapping[str, Any]:
        """Its own metrics are summed on the device, so it returns none."""
        runner = self._runners[index := self._task_at(self.step)]
        self._latest_epochs[index] = self.epoch
        update = functools.partial(runner.update, key=key, step=self.step - 1, clock=clock)
        self.learner = (
            self._averaging.around(update, self.learner, self.step) if self._averaging else update(self.learner)
        )
        return {}

    def measure(self, key: KeyData) -> Mapping[str, Any]:
        start_time = working_seconds()
        scores: dict[Metric, float] = {}
        for folder, evaluation in self._evaluations.items():
            measured = evaluation.run(self.learner, key)
            scores |= {self._scored[folder, name]: mean for name, mean in measured.metrics.items()}
            for name, counts in measured.matrices.items():
                self.writer(folder).image(self._scored[folder, name].tag, draw_confusion(counts), self.step)
            if measured.decoded:
                shown = dataclasses.replace(SHOWN, mode=folder)
                self._run.summaries.write_text(shown, measured.decoded.as_text(), self.step)
        if not np.isfinite([mean for metric, mean in scores.items() if metric.must_be_finite]).all():
            raise non_finite_error("the evaluation loss", self.step, "Try a lower learning rate, and check the data.")
        if scores:
            self.writer(EVALUATION_SECONDS.mode).scalar(
                EVALUATION_SECONDS.tag, working_seconds() - start_time, self.step
            )
        return {name_of(metric.curve): mean for metric, mean in scores.items()}

    def _build_spec(self) -> TrainerSpec:
        timetable, devices = self._task_timetable, self.devices
        self._averaging = None if self._ema_decay is None else Averaging(self._ema_decay, devices)
        module = instantiate("model", self._given_model)
        sets: list[Examples] = []
        expected = Expected.by(module)
        for prefix, task in self._training.items():
            sets.append(open_examples(named_data("training", prefix), task.labeled_data, expected))
            first = sets[0].pipeline
            expected = Expected.by(module, sets[0].columns, first.bucket_boundaries if first.teacher_forcing else ())
        examples = sets[0]
        self.model = examples.description.completed(module)
        adapted = as_model(self.model)
        self._runners = runners = [
            TaskRunner(index, prefix, task, sets[index], self.model, devices, timetable.eval_frequency)
            for index, (prefix, task) in enumerate(self._training.items())
        ]
        for runner in runners:
            self._resources.callback(runner.close)
        self._model_check = ModelCheck(self.model, adapted, jax.tree.map(np.zeros_like, examples.first.inputs))
        self._model_check.check_example_can_be_saved()
        self._evaluations = open_evaluations(
            adapted, self._evaluating, runners, devices, timetable.train_sample_size, expected
        )
        self._scored = {
            (folder, name): evaluation_metric(folder, name)
            for folder, evaluation in self._evaluations.items()
            for name in evaluation.task.metrics
        }
        scalars = [
            metric
            for (folder, name), metric in self._scored.items()
            if not is_matrix(self._evaluations[folder].task.metrics[name])
        ]
        curves = [metric.curve for metric in scalars]
        if self._scored and not curves:
            raise UsageError(
                "confusion_matrix is a picture, so there would be no score. Add a metric such as accuracy."
            )
        if timetable.eval_at is not None and not curves:
            raise UsageError("eval_at would be ignored, because there is nothing to evaluate. Give an EvalTask.")
        self._predict, self._norm = devices.jit(self._model_check.predict), devices.jit(optax.tree.norm)
        sets += [evaluation.examples for evaluation in self._evaluations.values()]
        of_training = [metric for runner in runners for metric in runner.metrics]
        return TrainerSpec(
            UpdateStepping(self, self._callbacks, timetable, self._read_tallies),
            settings={
                "model": self.model,
                **{name: value for runner in runners for name, value in runner.settings.items()},
                **flat_values(timetable),
                "shard_weights": devices.splits_learner,
                "ema_decay": self._averaging and self._averaging.decay,
            },
            source=TaskSource(runners, sets),
            defaults={f"{r.prefix}{each.name}": each.default for r in runners for each in dataclasses.fields(TrainTask)}
            | {"ema_decay": None},
            vital_settings={"The learning rate": largest_rate(runners)},
            network_spec=lambda: model_spec(self.model, self._model_check.example, sets, self.tasks[0].loss_fn),
            metrics=_with_headlines([*of_training, *scalars, EVALUATION_SECONDS]),
            eval_curves=curves,
            default_callbacks=[
                callback
                for task in self.eval_tasks
                for callback in description_of(task.labeled_data).default_callbacks(self.model, task)
            ],
            why_no_evaluation=None if curves else "There is nothing to evaluate. Give the loop an EvalTask.",
        )

    def _check_shapes(self, shapes: Learner) -> None:
        for part in [*self._runners, *self._evaluations.values()]:
            part.check(self._model_check, shapes)  # type: ignore[attr-defined]
        examples = self._runners[0].examples
        is_own_target = examples.description.codec or examples.pipeline.teacher_forcing
        if is_own_target and not isinstance(self.model, LanguageModel | Transformer):
            self._model_check.check_is_causal(self._initializer(0))

    def _read_tallies(self, is_due: bool) -> Points:
        tallies, norm = jax.device_get((self.learner.extras, self._norm(self.weights) if is_due else 0))
        length = self._task_timetable.eval_frequency
        reports = {
            runner.folder: runner.report(tally, (self.step - 1) // length * length)
            for runner, tally in zip(self._runners, tallies, strict=True)
        }
        return {mode: report | {WEIGHTS_L2.tag: float(norm)} for mode, report in reports.items() if report}


def _with_headlines(metrics: Sequence[Metric]) -> list[Metric]:
    """The loss gets a chart, with a line for each folder, and so does the first other metric that is evaluated."""
    other = next((metric.tag for metric in metrics if is_evaluated(metric.mode) and metric.tag != LOSS), LOSS)
    return [
        dataclasses.replace(each, headline=f"{each.tag.partition('/')[2]}/{each.mode}")
        if each.tag in (LOSS, other)
        else each
        for each in metrics
    ]
