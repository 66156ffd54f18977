"""The points of a sweep, and the names of their folders."""

import itertools
import math
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.results.groups import MAX_RUNS

_LONGEST_NAME = 200


class Choice(NamedTuple):
    """One value of a swept setting. `key` is how the front end finds the setting, and `name` how users do."""

    key: Any
    name: str
    value: Any

    @property
    def binding(self) -> str:
        return f"{self.name} = {self.value!r}"


Point = tuple[Choice, ...]


def make_grid(axes: Sequence[Sequence[Choice]], n_seeds: int) -> dict[str, Point]:
    """Returns each point by its name, which is fit for a folder."""
    if (n_runs := n_seeds * math.prod(map(len, axes))) > MAX_RUNS:
        raise UsageError(f"That makes {n_runs:,} runs, and a group holds at most {MAX_RUNS:,}. Split it.")
    grid = {_name(point): point for point in itertools.product(*axes)}
    if len(grid) * n_seeds < n_runs:
        raise UsageError("Two values of a sweep would share a folder. Give each once.")
    return grid


def _name(point: Point) -> str:
    name = ",".join(
        re.sub(r"[^\w.=+-]+", "_", choice.binding.replace(" = ", "=", 1).replace("'", "")).strip("_")
        for choice in point
    )
    return (
        name if len(name.encode()) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 4]}_{zlib.crc32(name.encode()):08x}"
    )
