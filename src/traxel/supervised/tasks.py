"""What a `Loop` trains on, and what it measures."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Annotated, Any

import optax

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, OptionalCount, OptionalLimit, Settings
from traxel.supervised.data.described import description_of
from traxel.supervised.metrics import MetricFn, bare
from traxel.trainer.schedules.scheduled import OptionalSchedulable
from traxel.trainer.storage import layout
from traxel.trainer.tracking.summaries import is_subfolder


def _check_metric(name: str, value: Any) -> MetricFn:
    if not callable(value) or inspect.isclass(value):
        raise UsageError(f"{name} must be a function of (outputs, targets), but is {value!r}. In gin: @cross_entropy.")
    return value


def _check_metrics(name: str, value: Any) -> dict[str, MetricFn]:
    if isinstance(value, list | tuple):
        named = {getattr(bare(metric), "__name__", "metric"): metric for metric in value}
        if len(named) < len(value):
            raise UsageError(f"Two of the {name} share a name. Give a dict from names to functions.")
        value = named
    if not value or not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a list of functions or a dict from names to them, but is {value!r}.")
    return {str(key): _check_metric(f"The metric {key!r}", metric) for key, metric in value.items()}


def _check_loss(name: str, value: Any) -> MetricFn:
    if hasattr(bare(_check_metric(name, value)), "after_mean"):
        raise UsageError(
            f"{name} is no plain mean, so it is only for evaluation. For perplexity, train on cross_entropy."
        )
    return value


def _check_prefix(name: str, value: Any) -> str:
    if not is_subfolder(value) or value.partition("/")[0] in (layout.KEPT, layout.SNAPSHOTS):
        raise UsageError(f"{name} must name a new subfolder of the run, such as 'digits', but is {value!r}.")
    return value


def _check_dtype(name: str, value: Any) -> str:
    return checks.one_of(["float32", "bfloat16"])(name, getattr(value, "__name__", None) or str(value))


Prefix = Annotated[str | None, checks.optional(_check_prefix)]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class UpdateSettings(Settings):
    """How a batch becomes an update.

    Attributes:
      max_gradient_norm: If given, gradients are scaled down to this global norm.
      n_microbatches: Adds up the gradient over this many parts of a batch, to save memory.
      compute_dtype: 'bfloat16' runs the model in that while training. Weights, slots and the loss stay float32.
      frozen_weights: Name prefixes, or patterns with *, of the weights and the state that stay as they are.
    """

    max_gradient_norm: OptionalLimit = None
    n_microbatches: Count = 1
    compute_dtype: Annotated[str, _check_dtype] = "float32"
    frozen_weights: Annotated[tuple[str, ...], checks.tuple_of(checks.text)] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class TrainTask(UpdateSettings):
    """Data, and how to learn from it.

    Attributes:
      labeled_data: A `Pipeline`, or its bare source.
      loss_fn: Maps (outputs, targets) to a loss for each example or token. The default is `cross_entropy`, and
        for a world model's data `world_model_loss`.
      optimizer: An Optax optimizer, uncalled; or a finished transformation with its own rate.
      learning_rate: A number, or a schedule over updates. The default is 0.001.
      batch_size: Examples in one update, over all devices.
      export_prefix: The task's folder of summaries. With several tasks, the default is its index.
    """

    labeled_data: Any
    loss_fn: Annotated[Any, checks.optional(_check_loss)] = None
    optimizer: Any = optax.adam
    learning_rate: OptionalSchedulable = None
    batch_size: Count = 32
    export_prefix: Prefix = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_fn is None:
            object.__setattr__(self, "loss_fn", description_of(self.labeled_data).default_loss())


@dataclasses.dataclass(frozen=True, eq=False)
class EvalTask(Settings):
    """Data, and the metrics to average over all of it.

    Attributes:
      labeled_data: As in `TrainTask`.
      metrics: Functions like `loss_fn`, as a list or by name.
      batch_size: Changes the speed and memory of evaluating, but not the result.
      n_eval_batches: Takes only the first so many, in place of a whole pass.
      export_prefix: As in `TrainTask`.
    """

    labeled_data: Any
    metrics: Annotated[Any, _check_metrics]
    batch_size: Count = 256
    n_eval_batches: OptionalCount = None
    export_prefix: Prefix = None


def by_prefix(name: str, tasks: Any, kind: type) -> dict[str, Any]:
    """Takes one task or a list. Returns them by the start of their folders' names: "" for a lone one, or "0/"."""
    listed = list(tasks) if isinstance(tasks, list | tuple) else [] if tasks is None else [tasks]
    for task in listed:
        if not isinstance(task, kind):
            raise UsageError(f"{name} must be a {kind.__name__} or a list of them, but has a {type(task).__name__}.")
    if len(listed) == 1 and listed[0].export_prefix is None:
        return {"": listed[0]}
    named = {f"{task.export_prefix or index}/": task for index, task in enumerate(listed)}
    if len(named) < len(listed):
        raise UsageError(f"Two of the {name} would share a folder. Give each its own export_prefix.")
    return named
