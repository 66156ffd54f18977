"""Reads `--sweep` and `--search`."""

from collections.abc import Sequence

from traxel.cli.gin_config import hiding, writing
from traxel.cli.gin_config.bindings import Binding, Config, Source
from traxel.cli.gin_config.parsing import typos
from traxel.cli.gin_config.reading import read_binding
from traxel.errors import UsageError
from traxel.groups.grid import Choice
from traxel.secrets import HIDDEN
from traxel.studies.space import Dimension, read_range


def read_sweeps(sweeps: Sequence[str], config: Config) -> list[Binding]:
    """Returns each as one binding of all its values."""
    read: list[Binding] = []
    for sweep in sweeps:
        read.append(_read_values(sweep, _place("sweep", sweep, config), "sweep", config, read))
    return read


def read_search(searches: Sequence[str], config: Config) -> tuple[list[Binding], list[Dimension]]:
    """Returns each as one binding of its choices, or of its range's ends; and the space that they span."""
    read, space = list[Binding](), []
    for search in searches:
        place, (name, _, values), kind = _place("search", search, config), search.partition("="), None
        if not values.lstrip().startswith("["):
            kind, ends = read_range(place, values)
            values = repr(ends)
        read.append(_read_values(f"{name}={values}", place, "search", config, read))
        space.append(Dimension(kind, as_axis(read[-1])))
    return read, space


def as_axis(swept: Binding) -> list[Choice]:
    return [Choice(swept.key, swept.name, value) for value in swept.value]


def _place(flag: str, text: str, config: Config) -> str:
    return f"--{flag}={hiding.Hider.of(config).in_unchecked_text(text)}"


def _read_values(text: str, place: str, flag: str, config: Config, earlier: Sequence[Binding]) -> Binding:
    swept = read_binding(typos.fix(text) or text, Source.COMMAND_LINE, place)
    if not isinstance(swept.value, list | tuple) or not swept.value:
        raise UsageError(f"{place}: give a list of values, as in --{flag}='PPO.gamma=[0.98, 0.99]'.")
    if HIDDEN in writing.as_bindings(config.values() | {swept.key: swept.value})[swept.name]:
        raise UsageError(
            f"{place}: a {flag}'s values are written down, so none may hold a secret. Bind each secret as a macro, "
            f"such as first_key = '...', and write %first_key in the {flag}."
        )
    if swept.key[2] == "random_seed" or swept.key in [each.key for each in earlier]:
        raise UsageError(f"{place}: {flag} each setting once, and seeds by --n_seeds.")
    for choice in as_axis(swept):
        read_binding(choice.binding, Source.COMMAND_LINE, place)
    return swept
