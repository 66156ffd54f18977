"""A world model's errors at each horizon: as a table, and as the tags of `srl_eval`."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from traxel.text import aligned
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric

FOLDER = "srl_eval"

_ERROR_TAG = re.compile(r"pred_error/context_(\d+)/horizon_(\d+)(?:/(.+))?")


def prediction_error(context: object, horizon: object, part: str = "") -> Metric:
    description = f"The mean squared error of an observation's elements, at horizon {horizon} from context {context}."
    return Metric(_tag("pred_error", context, horizon, part), description, FOLDER)


def no_change_error(context: object, horizon: object, part: str = "") -> Metric:
    description = f"The mean squared error at horizon {horizon} of repeating the last of {context} true observations."
    return Metric(_tag("no_change_error", context, horizon, part), description, FOLDER)


def disagreement(context: object, horizon: object, part: str = "") -> Metric:
    description = f"The mean disagreement of an ensemble's members, at horizon {horizon} from context {context}."
    return Metric(_tag("disagreement", context, horizon, part), description, FOLDER)


def pictures(context: object) -> Metric:
    return Metric(
        f"trajectories/context_{context}", "Pictures of the truth in grey, and the prediction in red.", FOLDER
    )


_METRICS = prediction_error, no_change_error, disagreement


class HorizonError(NamedTuple):
    """How far off the observation is that a model predicts `horizon` steps after `context` true ones.

    Attributes:
      part: The path of one array of a Dict or Tuple observation. It is empty for the whole observation.
      error: The mean squared error of the elements, in their own units.
      no_change_error: That of repeating the last true observation, if there is one.
      disagreement: The mean of an ensemble's, for the whole observation.
    """

    context: int
    horizon: int
    part: str
    error: float
    no_change_error: float | None = None
    disagreement: float | None = None

    @property
    def ratio(self) -> float | None:
        """Below 1, the model does better than predicting no change."""
        if self.no_change_error is None:
            return None
        return self.error / self.no_change_error if self.no_change_error else math.inf if self.error else math.nan


class ErrorTable(tuple[HorizonError, ...]):
    """Rows of `HorizonError`, which print as a table."""

    def __new__(cls, rows: Iterable[HorizonError] = ()) -> Self:
        return super().__new__(cls, sorted(rows, key=lambda row: (row.part, row.context, row.horizon)))

    @classmethod
    def last_in(cls, history: History) -> tuple[int, Self]:
        """Returns the step of a run's latest `srl_eval`, and its errors. There are none if it has had none."""
        points = {tag: history.get(FOLDER, tag)[-1] for tag in history.metrics_for_mode(FOLDER)}
        last_step = max((step for tag, (step, _) in points.items() if _ERROR_TAG.fullmatch(tag)), default=0)
        values: dict[str, Any] = {tag: value for tag, (step, value) in points.items() if step == last_step}
        places = [
            (int(found[1]), int(found[2]), found[3] or "") for found in map(_ERROR_TAG.fullmatch, values) if found
        ]
        return last_step, cls(HorizonError(*at, *(values.get(metric(*at).tag) for metric in _METRICS)) for at in places)  # type: ignore[arg-type]

    def by_tag(self) -> dict[str, float]:
        return {
            metric(*row[:3]).tag: value
            for row in self
            for metric, value in zip(_METRICS, row[3:], strict=True)
            if value is not None
        }

    def scores(self) -> dict[str, float]:
        """Returns each number under a short name, by which a group's runs are compared."""
        return {
            f"{name.replace('_', ' ')} at context {row.context}, horizon {row.horizon}{row.part and f', {row.part}'}": x
            for row in self
            for name in ("error", "no_change_error", "ratio", "disagreement")
            if (x := getattr(row, name)) is not None and math.isfinite(x)
        }

    def cells(self) -> list[list[str]]:
        """Returns the headings and then the rows, without the columns that are empty."""
        columns = {
            "part": [row.part or "(all)" for row in self] if any(row.part for row in self) else [],
            "context": [str(row.context) for row in self],
            "horizon": [str(row.horizon) for row in self],
            "error": [_shown(row.error) for row in self],
            "no change": [_shown(row.no_change_error) for row in self],
            "ratio": [_shown(row.ratio) for row in self],
            "disagreement": [_shown(row.disagreement) for row in self],
        }
        filled = [[heading, *cells] for heading, cells in columns.items() if any(cells)]
        return [list(row) for row in zip(*filled, strict=True)]

    def __str__(self) -> str:
        return aligned(self.cells())


def _tag(name: str, context: object, horizon: object, part: str) -> str:
    return f"{name}/context_{context}/horizon_{horizon}" + (f"/{part}" if part else "")


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
