"""`train`: what `traxel train` runs."""

from typing import Any

import optax

from traxel.errors import UsageError
from traxel.settings.flat import flat_settings, flat_values
from traxel.supervised.inputs import Inputs
from traxel.supervised.loop import Loop
from traxel.supervised.metrics import Metric, cross_entropy, default_metrics
from traxel.supervised.tasks import EvalTask, TrainTask
from traxel.trainer.schedules import check_schedulable
from traxel.trainer.settings import RunSettings
from traxel.trainer.trainer import PathLike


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
    eval_frequency: int = 100,
    *,
    run: RunSettings,
) -> Loop:
    """Trains until the run has `steps` updates in all. Returns the closed loop, for its history and state.

    Args:
      output_dir: The run's folder. If it holds a checkpoint, the run resumes.
      model: A Flax module or a `Model`, or a function that returns one.
      inputs: An `Inputs`, or a function that returns one.
      optimizer: As in `TrainTask`.
      lr_schedule_fn: A number, a schedule, or a function of no arguments that returns either.
      loss_fn: As in `TrainTask`.
      metrics: As in `EvalTask`. By default the loss, and with `cross_entropy` the accuracy too.
      steps: The total of updates.
      eval_frequency: As in `Loop`.
      **settings: The fields of `RunSettings` and `SaveSettings`.
    """
    data = inputs() if callable(inputs) else inputs
    if model is None or not isinstance(data, Inputs):
        raise UsageError(
            f"train needs a model and Inputs, but has model={model!r} and inputs of type {type(data).__name__}. "
            "In gin, bind both: train.model = @MLP and train.inputs = @digits."
        )
    task = TrainTask(data.train_data, loss_fn, optimizer, _learning_rate_from(lr_schedule_fn), data.batch_size)
    eval_task = None
    if data.eval_data is not None:
        chosen = default_metrics(loss_fn) if metrics is None else metrics
        eval_task = EvalTask(data.eval_data, chosen, data.eval_batch_size or EvalTask.batch_size)
    elif metrics is not None:
        raise UsageError("metrics would be ignored, because the inputs have no eval_data. Add some.")
    with Loop(model, task, eval_task, output_dir, eval_frequency=eval_frequency, **flat_values(run)) as loop:
        loop.run_until(steps)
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
