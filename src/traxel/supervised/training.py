"""`train`: what `traxel train` runs."""

from collections.abc import Sequence
from typing import Any

import optax

from traxel.errors import UsageError
from traxel.settings.checks import PathLike
from traxel.settings.flat import flat_settings, flat_values
from traxel.supervised.data.pipeline import Inputs
from traxel.supervised.loop import Loop
from traxel.supervised.metrics import Metric, cross_entropy, default_metrics
from traxel.supervised.tasks import EvalTask, TrainTask, UpdateSettings, by_prefix
from traxel.supervised.timetable import Timetable
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.schedules.scheduled import check_schedulable
from traxel.trainer.settings import RunSettings


@flat_settings
def train(
    output_dir: PathLike | None,
    model: Any = None,
    inputs: Any = None,
    optimizer: Any = optax.adam,
    lr_schedule_fn: Any = None,
    loss_fn: Metric = cross_entropy,
    metrics: Any = None,
    steps: int = 1000,
    *,
    callbacks: Any = (),
    shard_weights: bool = False,
    additional_train_tasks: Sequence[TrainTask] = (),
    additional_eval_tasks: Sequence[EvalTask] = (),
    update: UpdateSettings,
    timetable: Timetable,
    run: RunSettings,
) -> Loop:
    """Trains until the run has `steps` updates in all. Returns the closed loop, for its history and state.

    Args:
      output_dir: The run's folder. If it holds a checkpoint, the run resumes.
      model: As in `Loop`.
      inputs: An `Inputs`, or a function that returns one.
      optimizer: As in `TrainTask`.
      lr_schedule_fn: A number, a schedule, or a function of no arguments that returns either.
      loss_fn: As in `TrainTask`.
      metrics: As in `EvalTask`. By default the loss, and with `cross_entropy` the accuracy too.
      steps: The total of updates.
      callbacks, shard_weights: As in `Loop`.
      additional_train_tasks, additional_eval_tasks: They follow the tasks that are made from `inputs`.
      **settings: The fields of `UpdateSettings`, `Timetable`, `RunSettings` and `SaveSettings`.
    """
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
        chosen = default_metrics(loss_fn) if metrics is None else metrics
        eval_tasks = [
            EvalTask(data.eval_data, chosen, data.eval_batch_size or EvalTask.batch_size, data.n_eval_batches)
        ]
    elif metrics is not None:
        raise UsageError("metrics would be ignored, because the inputs have no eval_data. Add some.")
    tasks += by_prefix("additional_train_tasks", additional_train_tasks, TrainTask).values()
    eval_tasks += by_prefix("additional_eval_tasks", additional_eval_tasks, EvalTask).values()
    loop = Loop(
        model,
        tasks,
        eval_tasks,
        output_dir,
        callbacks=callbacks,
        shard_weights=shard_weights,
        **flat_values(timetable, run),
    )
    (run.monitor or Monitor()).train(loop, steps, None)
    return loop


def _learning_rate_from(lr_schedule_fn: Any) -> Any:
    """A schedule needs its step, so only the function that makes one can be called without arguments."""
    rate = lr_schedule_fn
    if callable(rate):
        try:
            rate = rate()
        except TypeError:
            return check_schedulable("lr_schedule_fn", lr_schedule_fn)
    return None if rate is None else check_schedulable("lr_schedule_fn", rate)
