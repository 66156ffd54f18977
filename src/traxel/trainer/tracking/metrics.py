"""What a run knows of a metric, beyond its numbers."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, non_finite_error
from traxel.settings import checks
from traxel.settings.checks import Flag, Settings
from traxel.trainer.tracking.curves import EVAL, Curve, is_evaluated, kind_of


def is_subfolder(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and not {"", ".", ".."}.intersection(name.split("/"))


def _check_mode(name: str, value: Any) -> str:
    if not is_subfolder(value):
        raise UsageError(f"{name} must name a subfolder of the run, such as 'eval', but is {value!r}.")
    return value


def _check_description(name: str, value: Any) -> str:
    return value if value == "" else checks.text(name, value)


@dataclasses.dataclass(frozen=True)
class Metric(Settings):
    """Declares a metric of your own: where it is logged, and how an epoch's values become one point.

    Attributes:
      tag: Its name in the history and in TensorBoard.
      description: What it measures, in a sentence, which TensorBoard shows.
      mode: The subfolder that it is logged to.
      reduction: How the values of an epoch's updates become one point: 'mean', 'sum' or 'last'.
      must_be_finite: Whether NaN or infinity ends the run, before that state is saved.
      headline: Repeats it among TensorBoard's first cards, as `Overview/<headline>`. Headlines that agree up to the
        first slash, as 'loss/eval' and 'loss/train' do, share a chart. Of two metrics with one headline, the later
        takes it.
      spread: The tag of its standard deviation, which that chart draws as a band.
    """

    tag: Annotated[str, checks.text]
    description: Annotated[str, _check_description] = ""
    mode: Annotated[str, _check_mode] = "train"
    reduction: Annotated[str, checks.one_of(["mean", "sum", "last"])] = "mean"
    must_be_finite: Flag = False
    headline: Annotated[str | None, checks.optional(checks.text)] = None
    spread: Annotated[str | None, checks.optional(checks.text)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spread and not self.headline:
            raise UsageError(f"The spread of {self.tag!r} would be ignored, since it has no headline. Give it one.")

    @property
    def curve(self) -> Curve:
        return self.mode, self.tag

    def reduce(self, values: npt.NDArray[Any]) -> float:
        """Returns an epoch's one point.

        Args:
          values (array): The values of the epoch's updates, in order.
        """
        if self.reduction == "last":
            return float(values[-1])
        return float(values.sum(dtype=np.float64) if self.reduction == "sum" else values.mean(dtype=np.float64))

    def check(self, values: npt.ArrayLike, step: int, fix: str) -> None:
        """Raises a `RunError` if the metric must be finite and is not.

        Args:
          values (array): The values to check.
          step: The step, for the error's message.
          fix: What the message advises.
        """
        if self.must_be_finite and not np.isfinite(values).all():
            raise non_finite_error(f"the metric {self.tag}", step, fix)


class DeclaredMetrics:
    """Finds the declaration of what a train step returns. Of two for one tag, the later counts."""

    def __init__(self, metrics: Iterable[Metric] = ()) -> None:
        self._by_tag = {metric.tag: metric for metric in metrics}

    def __getitem__(self, tag: str) -> Metric:
        """A tag that nobody has declared behaves as the manual says."""
        if tag not in self._by_tag:
            reduction = "last" if str(tag).startswith("training/") else "mean"
            self._by_tag[tag] = Metric(tag, reduction=reduction, must_be_finite="loss" in str(tag))
        return self._by_tag[tag]


def of_training(metrics: Iterable[Metric]) -> list[Metric]:
    """An evaluation's metric may share its tag with a train step's."""
    return [metric for metric in metrics if kind_of(metric.mode) != EVAL]


def merge_declared(fixed: Iterable[Metric], declared: Iterable[Metric]) -> list[Metric]:
    """Returns one for each curve. The trainer works out the `fixed` ones itself, so their behaviour cannot change."""
    stock = {metric.curve: metric for metric in fixed}
    merged = dict(stock)
    for metric in declared:
        own = stock.get(metric.curve, metric)
        # Whatever evaluation logs is checked as its last declaration says.
        must_be_finite = own.must_be_finite or (metric.must_be_finite and is_evaluated(metric.mode))
        if (metric.reduction, metric.must_be_finite) != (own.reduction, must_be_finite):
            raise UsageError(
                f"The trainer works out {metric.tag!r} itself, so its declaration would be ignored. "
                f"Declare it with reduction={own.reduction!r} and must_be_finite={own.must_be_finite}."
            )
        earlier = merged.get(metric.curve, metric)
        shown = {
            name: getattr(metric, name) or getattr(earlier, name) for name in ("description", "headline", "spread")
        }
        merged[metric.curve] = dataclasses.replace(metric, **shown)
    return list(merged.values())


def check_declared(owner: object, metrics: Any) -> list[Metric]:
    """Takes the `declared_metrics` of a trainer or a callback."""
    return check_metrics(f"The declared_metrics of {type(owner).__name__}", metrics)


def check_metrics(name: str, metrics: Any) -> list[Metric]:
    if not isinstance(metrics, list | tuple) or not all(isinstance(metric, Metric) for metric in metrics):
        raise UsageError(
            f"{name} must be a list of traxel.trainer.Metric, such as [Metric('success', mode='eval')], "
            f"but is {metrics!r}."
        )
    return list(metrics)
