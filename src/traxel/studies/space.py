"""The settings that a study searches, each over a range or a list of choices."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.groups.grid import Choice, Point

Params = dict[str, Any]
"""What Optuna sees of a trial: a number for each range, and an index for each list of choices."""

RANGES = "log(1e-5, 1e-2), uniform(0, 1), int(1, 8) or log_int(8, 512)"
_RANGE = re.compile(r"\s*(log|uniform|int|log_int)\s*\(([-+\w.\s]{1,50}),([-+\w.\s]{1,50})\)\s*")
_N_DIGITS = 4


class Dimension(NamedTuple):
    """One searched setting. `kind` is that of a range, whose `choices` are its two ends; or None."""

    kind: str | None
    choices: Sequence[Choice]

    @property
    def name(self) -> str:
        return self.choices[0].name

    @property
    def values(self) -> list[Any]:
        return [choice.value for choice in self.choices]

    @property
    def is_log(self) -> bool:
        return self.kind in ("log", "log_int")

    @property
    def is_whole(self) -> bool:
        return self.kind in ("int", "log_int")

    @property
    def size(self) -> float:
        if self.kind is None:
            return len(self.choices)
        return self.values[1] - self.values[0] + 1 if self.is_whole else math.inf

    def __str__(self) -> str:
        """As `--search` takes it."""
        return f"{self.name}={self.kind}{tuple(self.values)}" if self.kind else f"{self.name}={self.values}"

    def rounded(self, param: Any) -> Any:
        """People read these numbers and type them again."""
        if math.isfinite(self.size):
            return param
        low, high = self.values
        scale = min(param, high - low) if self.is_log else high - low
        return float(min(max(round(param, _N_DIGITS - 1 - math.floor(math.log10(scale))), low), high))

    def holds(self, param: Any) -> bool:
        low, high = self.values if self.kind else (0, self.size - 1)
        return type(param) is (int if math.isfinite(self.size) else float) and low <= param <= high

    def choice(self, param: Any) -> Choice:
        return self.choices[0]._replace(value=param) if self.kind else self.choices[param]


Space = Sequence[Dimension]


def read_range(place: str, text: str) -> tuple[str, list[Any]]:
    """Returns its kind and its two ends."""
    try:
        if not (match := _RANGE.fullmatch(text)):
            raise ValueError
        kind, ends = match[1], [ast.literal_eval(end.strip()) for end in match.groups()[1:]]
        if not all(type(end) in (int, float) and math.isfinite(end) for end in ends):
            raise ValueError
    except (ValueError, SyntaxError):
        raise UsageError(f"{place}: give a list of choices, such as [0.9, 0.99], or a range: {RANGES}.") from None
    if not ends[0] < ends[1]:
        raise UsageError(f"{place}: a range goes from its lower end to its upper. Put the smaller number first.")
    if kind.startswith("log") and ends[0] <= 0:
        raise UsageError(f"{place}: a log range must lie above 0. Raise its lower end, or use uniform or int.")
    if kind.endswith("int") and any(end % 1 for end in ends):
        raise UsageError(f"{place}: the ends must be whole numbers. For fractions, use uniform or log.")
    return kind, list(map(int if kind.endswith("int") else float, ends))


def check_space(space: Space) -> None:
    for dimension in space:
        if len(set(map(repr, dimension.values))) < len(dimension.values):
            raise UsageError(f"{dimension} holds a choice twice. Give each once.")
        if dimension.size == 1:
            raise UsageError(f"{dimension} leaves nothing to choose. Add choices, or set it outside the search.")


def point_of(space: Space, params: Mapping[str, Any]) -> Point:
    return tuple(dimension.choice(params[dimension.name]) for dimension in space)
