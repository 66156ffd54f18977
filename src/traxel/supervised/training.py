"""`train`: what `traxel train` runs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import optax

from traxel.errors import UsageError
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.constructors import check_takes, keywords_of
from traxel.settings.documentation import documented
from traxel.settings.flat import GivenNames, flat_settings, flat_values, typed_as
from traxel.supervised.data.described import description_of
from traxel.supervised.data.pipeline import Inputs
from traxel.supervised.loop import Loop
from traxel.supervised.metrics.per_example import MetricFn
from traxel.supervised.tasks import EvalTask, TrainTask, UpdateSettings, by_prefix
from traxel.supervised.timetable import TaskTimetable
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.schedules.scheduled import check_schedulable
from traxel.trainer.settings import RunSettings
from traxel.trainer.trainer import Trainer

_FOR_ANY_TRAINER = ("output_dir", "steps", "trainer_class")


@documented(Loop, TrainTask)
@typed_as(signatures.train)
@flat_settings
def train(
    output_dir: PathLike | None,
    model: Any = None,
    inputs: Any = None,
    optimizer: Any = optax.adam,
    lr_schedule_fn: Any = None,
    loss_fn: MetricFn | None = None,
    metrics: Any = None,
    steps: int = 1000,
    *,
    trainer_class: Callable[..., Trainer] = Loop,
    shard_weights: bool = False,
    ema_decay: float | None = None,
    additional_train_tasks: Sequence[TrainTask] = (),
    additional_eval_tasks: Sequence[EvalTask] = (),
    update: UpdateSettings,
    timetable: TaskTimetable,
    run: RunSettings,
    given: GivenNames,
) -> Loop | Any:
    """Trains a model up to a total of updates, as `traxel train` does. Returns the closed trainer.

    Args:
      inputs (Inputs | Callable): The data, or a function that returns it.
      lr_schedule_fn (float | schedule | None): The learning rate, or a function of no arguments that returns it. None
        means 0.001.
      metrics (list | dict | None): Functions like `loss_fn` to evaluate, as a list or by name. None means the loss,
        with a classifier's accuracy or the parts of a world model's loss.
      steps: The total of updates, counting those of earlier starts.
      trainer_class (type): `Loop` or a subclass, which gets the model and the tasks; or another subclass of `Trainer`,
        which gets `output_dir`. Either gets the settings that are given here, and keeps its own defaults for the rest.
      additional_train_tasks: More tasks to train on, after the one that is made from `inputs`.
      additional_eval_tasks: More tasks to evaluate on, after the one that is made from `inputs`.
    """
    kind = _class_of(trainer_class)
    every = {"shard_weights": shard_weights, **flat_values(timetable, run)}
    every |= {"ema_decay": ema_decay} if issubclass(kind, Loop) else {}
    settings = {"output_dir": output_dir} | {name: value for name, value in every.items() if name in given}
    if unusable := sorted(given - {*settings, *own_settings_of_train(kind)}):
        raise UsageError(
            f"{unusable[0]} would be ignored, because {kind.__name__} is no Loop and has its own model and data. "
            f"Leave out train's {', '.join(unusable)}."
        )
    check_takes("train", kind, settings)
    if issubclass(kind, Loop):
        tasks, eval_tasks = _tasks(model, inputs, optimizer, lr_schedule_fn, loss_fn, metrics, update)
        tasks += by_prefix("additional_train_tasks", additional_train_tasks, TrainTask).values()
        eval_tasks += by_prefix("additional_eval_tasks", additional_eval_tasks, EvalTask).values()
        trainer = trainer_class(model, tasks, eval_tasks, **settings)
    else:
        trainer = trainer_class(**settings)
    (run.monitor or Monitor()).train(trainer, steps, None)
    return trainer


def own_settings_of_train(kind: type[Trainer]) -> set[str]:
    """Returns those that `train` uses itself with this class, and does not pass on."""
    if not issubclass(kind, Loop):
        return set(_FOR_ANY_TRAINER)
    return {*_FOR_ANY_TRAINER, "model", *(inspect.signature(train).parameters.keys() - keywords_of(Loop).keys())}


def _class_of(trainer_class: Any) -> type[Trainer]:
    kind = getattr(trainer_class, "func", trainer_class)  # Of a partial.
    if not inspect.isclass(kind) or not issubclass(kind, Trainer) or inspect.isabstract(kind):
        raise UsageError(
            f"trainer_class must be Loop, or a subclass of Trainer with all its methods, but is {trainer_class!r}. "
            "In gin: @MyTrainer."
        )
    if "train_env" in keywords_of(kind):
        raise UsageError(f"trainer_class is {kind.__name__}, which trains by reinforcement. Use train_rl.")
    return kind


def _tasks(
    model: Any,
    inputs: Any,
    optimizer: Any,
    lr_schedule_fn: Any,
    loss_fn: MetricFn | None,
    metrics: Any,
    update: UpdateSettings,
) -> tuple[list[TrainTask], list[EvalTask]]:
    data = inputs() if callable(inputs) else inputs
    if model is None or not isinstance(data, Inputs):
        raise UsageError(
            f"train needs a model and Inputs, but has model={model!r} and inputs of type {type(data).__name__}. "
            "In gin, bind both: train.model = @MLP and train.inputs = @digits."
        )
    rate = _learning_rate_from(lr_schedule_fn)
    tasks = [TrainTask(data.train_data, loss_fn, optimizer, rate, data.batch_size, **flat_values(update))]
    eval_tasks = []
    if data.eval_data is not None:
        chosen = description_of(data.eval_data).default_metrics(tasks[0].loss_fn) if metrics is None else metrics
        eval_tasks = [
            EvalTask(data.eval_data, chosen, data.eval_batch_size or EvalTask.batch_size, data.n_eval_batches)
        ]
    elif metrics is not None:
        raise UsageError("metrics would be ignored, because the inputs have no eval_data. Add some.")
    return tasks, eval_tasks


def _learning_rate_from(lr_schedule_fn: Any) -> Any:
    """A schedule needs its step, so only the function that makes one can be called without arguments."""
    rate = lr_schedule_fn
    if callable(rate):
        try:
            rate = rate()
        except TypeError:
            return check_schedulable("lr_schedule_fn", lr_schedule_fn)
    return None if rate is None else check_schedulable("lr_schedule_fn", rate)
