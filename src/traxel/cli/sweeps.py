"""Reads `--sweep`."""

from collections.abc import Sequence

from traxel.cli.gin_config import hiding, writing
from traxel.cli.gin_config.bindings import Binding, Config, Source
from traxel.cli.gin_config.parsing import typos
from traxel.cli.gin_config.reading import read_binding
from traxel.errors import UsageError
from traxel.groups.grid import Choice
from traxel.secrets import HIDDEN


def read_sweeps(sweeps: Sequence[str], config: Config) -> list[Binding]:
    """Returns each as one binding of all its values."""
    read: list[Binding] = []
    for sweep in sweeps:
        place = f"--sweep={hiding.Hider.of(config).in_unchecked_text(sweep)}"
        swept = read_binding(typos.fix(sweep) or sweep, Source.COMMAND_LINE, place)
        if not isinstance(swept.value, list | tuple) or not swept.value:
            raise UsageError(f"{place}: give a list of values, as in --sweep='PPO.gamma=[0.98, 0.99]'.")
        if HIDDEN in writing.as_bindings(config.values() | {swept.key: swept.value})[swept.name]:
            raise UsageError(
                f"{place}: a sweep's values name its folders, so none may hold a secret. Bind each secret as a macro, "
                "such as first_key = '...', and write %first_key in the sweep."
            )
        if swept.key[2] == "random_seed" or swept.key in [each.key for each in read]:
            raise UsageError(f"{place}: sweep each setting once, and seeds by --n_seeds.")
        for choice in as_axis(swept):
            read_binding(choice.binding, Source.COMMAND_LINE, place)
        read.append(swept)
    return read


def as_axis(swept: Binding) -> list[Choice]:
    return [Choice(swept.key, swept.name, value) for value in swept.value]
