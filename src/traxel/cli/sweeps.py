"""The grid that `--sweep` makes."""

import itertools
import math
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from traxel.cli.gin_config.bindings import Key, name_of
from traxel.cli.gin_config.reading import read_config
from traxel.errors import UsageError

MAX_RUNS = 1000
_LONGEST_NAME = 200


class Choice(NamedTuple):
    key: Key
    value: Any

    @property
    def binding(self) -> str:
        return f"{name_of(self.key)} = {self.value!r}"


Point = tuple[Choice, ...]


def read_grid(sweeps: Sequence[str], imports: Sequence[str], n_seeds: int) -> dict[str, Point]:
    """Returns each point by its name, which is fit for a folder."""
    axes: list[list[Choice]] = []
    for sweep in sweeps:
        name, _, values = sweep.partition("=")
        try:
            listed = read_config([], [*imports, f"values = {values}"]).bindings[-1].value
            if not isinstance(listed, list | tuple) or not listed:
                raise UsageError("give a list of values, as in --sweep='PPO.gamma=[0.98, 0.99]'.")
            keys = [read_config([], [*imports, f"{name} = {value!r}"]).bindings[-1].key for value in listed]
        except UsageError as error:
            raise UsageError(f"--sweep={sweep}: {error}") from error
        if keys[0][2] == "random_seed" or keys[0] in [axis[0].key for axis in axes]:
            raise UsageError(f"--sweep={sweep}: sweep each setting once, and seeds by --n_seeds.")
        axes.append(list(map(Choice, keys, listed)))
    if (n_runs := n_seeds * math.prod(map(len, axes))) > MAX_RUNS:
        raise UsageError(f"That makes {n_runs:,} runs, and a group holds at most {MAX_RUNS:,}. Split it.")
    grid = {_name(point): point for point in itertools.product(*axes)}
    if len(grid) * n_seeds < n_runs:
        raise UsageError("Two values of a --sweep would share a folder. Give each once.")
    return grid


def _name(point: Point) -> str:
    name = ",".join(
        re.sub(r"[^\w.=+-]+", "_", choice.binding.replace(" = ", "=", 1).replace("'", "")).strip("_")
        for choice in point
    )
    return (
        name if len(name.encode()) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 4]}_{zlib.crc32(name.encode()):08x}"
    )
