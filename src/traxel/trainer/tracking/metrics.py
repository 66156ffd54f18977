"""What a run knows of a metric, beyond its numbers."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Flag, Settings
from traxel.trainer.tracking.curves import Curve


def is_subfolder(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and not {"", ".", ".."}.intersection(name.split("/"))


def _check_mode(name: str, value: Any) -> str:
    if not is_subfolder(value):
        raise UsageError(f"{name} must name a subfolder of the run, such as 'eval', but is {value!r}.")
    return value


@dataclasses.dataclass(frozen=True)
class Metric(Settings):
    """Declares a metric.

    Attributes:
      tag: Its name in the history and in TensorBoard.
      description: What it measures, in a sentence.
      mode: The subfolder that it is logged to.
      reduction: How the values of an epoch's updates become one point: 'mean', 'sum' or 'last'.
      must_be_finite: Whether NaN or infinity ends the run, before that is saved.
    """

    tag: Annotated[str, checks.text]
    description: str = ""
    mode: Annotated[str, _check_mode] = "train"
    reduction: Annotated[str, checks.one_of(["mean", "sum", "last"])] = "mean"
    must_be_finite: Flag = False

    @property
    def curve(self) -> Curve:
        return self.mode, self.tag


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


def check_declared(owner: object, metrics: Any) -> list[Metric]:
    """Takes the `declared_metrics` of a trainer or a callback."""
    if not isinstance(metrics, list | tuple) or not all(isinstance(metric, Metric) for metric in metrics):
        raise UsageError(
            f"The declared_metrics of {type(owner).__name__} must be a list of traxel.trainer.Metric, such as "
            f"[Metric('success', mode='eval')], but is {metrics!r}."
        )
    return list(metrics)
