"""What a `Loop` trains on, and what it measures."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Annotated, Any

import optax

from traxel.errors import UsageError
from traxel.settings.checks import Count, Settings
from traxel.supervised.metrics import Metric, cross_entropy
from traxel.trainer.schedules import OptionalSchedulable


def _check_metric(name: str, value: Any) -> Metric:
    if not callable(value) or inspect.isclass(value):
        raise UsageError(f"{name} must be a function of (outputs, targets), but is {value!r}. In gin: @cross_entropy.")
    return value


def _check_metrics(name: str, value: Any) -> dict[str, Metric]:
    if isinstance(value, list | tuple):
        named = {getattr(metric, "__name__", "metric"): metric for metric in value}
        if len(named) < len(value):
            raise UsageError(f"Two of the {name} share a name. Give a dict from names to functions.")
        value = named
    if not value or not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a list of functions or a dict from names to them, but is {value!r}.")
    return {str(key): _check_metric(f"The metric {key!r}", metric) for key, metric in value.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class TrainTask(Settings):
    """Data, and how to learn from it.

    Attributes:
      labeled_data: Arrays: `(inputs, targets)` or `(inputs, targets, weights)`.
      loss_fn: Maps (outputs, targets) to a loss for each example or token.
      optimizer: An Optax optimizer, uncalled; or a finished transformation with its own rate.
      learning_rate: A number, or a schedule over updates. The default is 0.001.
      batch_size: Examples in one update, over all devices.
    """

    labeled_data: Any
    loss_fn: Annotated[Metric, _check_metric] = cross_entropy
    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    batch_size: Count = 32


@dataclasses.dataclass(frozen=True, eq=False)
class EvalTask(Settings):
    """Data, and the metrics to average over all of it.

    Attributes:
      labeled_data: As in `TrainTask`.
      metrics: Functions like `loss_fn`, as a list or by name.
      batch_size: Changes the speed and memory of evaluating, but not the result.
    """

    labeled_data: Any
    metrics: Annotated[Any, _check_metrics]
    batch_size: Count = 256
