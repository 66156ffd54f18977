"""What a `Loop` trains on, and what it measures."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Annotated, Any

import optax

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, OptionalCount, OptionalLimit, Settings
from traxel.settings.documentation import documented
from traxel.supervised.class_weights import check_class_weights
from traxel.supervised.data.described import description_of
from traxel.supervised.metrics.decoded import is_decoded
from traxel.supervised.metrics.per_example import FOR_REGRESSION, MetricFn, bare, whole_set_score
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
    if hasattr(bare(_check_metric(name, value)), "after_mean") or whole_set_score(value) or is_decoded(value):
        raise UsageError(
            f"{name} is no plain mean, so it is only for evaluation. List it among the metrics, and train on "
            "cross_entropy or l2_loss."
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
    """The update.

    Attributes:
      max_gradient_norm: Gradient clipping: the largest global norm.
      n_microbatches: Gradient accumulation: splits each batch into this many parts and sums their gradients, to save
        memory. The result is the same, unless the model has batch norm or dropout.
      compute_dtype: Mixed precision: 'bfloat16' runs the model in that type while training. The weights, the optimizer
        state, the loss and evaluation stay float32.
      frozen_weights: Name prefixes or patterns, such as `['torso', '*/bias']`, of the weights that are not trained;
        `'!head'` is all but the head. A frozen layer keeps its state too, and runs in evaluation mode.
      class_weights (list[float] | dict[int, float] | str | None): Each class's weight in the training loss, against
        imbalance. 'balanced' reads the labels once, and makes every class count equally. Evaluation is not weighted.
    """

    max_gradient_norm: OptionalLimit = None
    n_microbatches: Count = 1
    compute_dtype: Annotated[str, _check_dtype] = "float32"
    frozen_weights: Annotated[tuple[str, ...], checks.tuple_of(checks.text)] = ()
    class_weights: Annotated[Any, checks.optional(check_class_weights)] = None


@documented()
@dataclasses.dataclass(frozen=True, eq=False)
class TrainTask(UpdateSettings):
    """Training data, and how to learn from it.

    Attributes:
      labeled_data (Pipeline | data): The examples: a `Pipeline`, or any source that it takes.
      loss_fn (Callable | None): Maps (outputs, targets) to a loss for each example or token. None means
        `cross_entropy`, or `world_model_loss` for a world model's data.
      optimizer (Optax optimizer): An uncalled one such as `optax.adamw`, or a ready-made one with its own
        rate.
      learning_rate: The learning rate. A schedule counts updates. None means 0.001.
      batch_size: The examples in one update, over all devices.
      export_prefix: The subfolder for the task's curves. With several tasks, None means its index.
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
        if self.class_weights and bare(self.loss_fn) in FOR_REGRESSION:
            raise UsageError("class_weights are for a classifier. For regression, give each example a weight.")


@documented(TrainTask)
@dataclasses.dataclass(frozen=True, eq=False)
class EvalTask(Settings):
    """Evaluation data, and the metrics to average over all of it.

    Attributes:
      metrics (list | dict): Functions that map (outputs, targets) to a value for each example or token, or metrics of
        the whole set such as `macro_f1` and `bleu`; as a list or by name.
      batch_size: The examples in one batch. It changes the speed and memory of evaluation, but not the result.
      n_eval_batches: Evaluates only the first so many batches, in place of a whole pass.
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
