"""Reads `--sweep`."""

from collections.abc import Sequence

from traxel.cli.gin_config.bindings import name_of
from traxel.cli.gin_config.reading import read_config
from traxel.errors import UsageError
from traxel.groups.grid import Choice


def read_axes(sweeps: Sequence[str], imports: Sequence[str]) -> list[list[Choice]]:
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
        axes.append([Choice(key, name_of(key), value) for key, value in zip(keys, listed, strict=True)])
    return axes
