"""Writes the config that a run really uses, so that it can be repeated or resumed from that alone."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import gin

from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import Binding, Config, Key, name_of

CONFIG_NAME = "config.gin"
HEADER = "# Written by Traxel: the bindings and defaults that this run uses."


def with_defaults(bindings: Iterable[Binding]) -> dict[Key, object]:
    """Adds the defaults of whatever has been called, so that a later change of default cannot alter the run."""
    values: dict[Key, object] = {binding.key: binding.value for binding in bindings}
    defaults = {
        ("", configurable, parameter): value
        for (scope, configurable), arguments in internals.calls_so_far().items()
        for parameter, value in arguments.items()
        if not configurable.startswith("gin.")
        and not any(key[1:] == (configurable, parameter) and f"{scope}/".startswith(f"{key[0]}/") for key in values)
    }
    return defaults | values


def as_bindings(values: Mapping[Key, object]) -> dict[str, str]:
    """Returns gin's text for each value, with macros first and the rest grouped by configurable."""

    def order(key: Key) -> tuple[bool, str]:
        return key[1] != internals.MACRO, name_of(key).lower()

    return {name_of(key): repr(values[key]) for key in sorted(values, key=order)}


def config_text(imports: Sequence[str], bindings: Mapping[str, str], notes: Iterable[object] = ()) -> str:
    comments = [f"# {line}" for note in notes for line in str(note).splitlines()]
    groups = itertools.groupby(bindings, key=lambda name: name.rpartition(".")[0])
    blocks = [comments, list(dict.fromkeys(imports))]
    blocks += [[f"{name} = {bindings[name]}" for name in group] for _, group in groups]
    body = "".join("\n" + "\n".join(block) + "\n" for block in blocks if block)
    return f"{_first_line(body)}\n{body}"


def is_unedited(text: str) -> bool:
    """Whether a config is just as Traxel wrote it. Once edited, it is the user's and is checked as such."""
    first_line, _, body = text.partition("\n")
    return first_line == _first_line(body)


def _first_line(body: str) -> str:
    return f"{HEADER} ({zlib.crc32(body.encode(errors='replace')):08x})"


def worker_setup(config: Config) -> Callable[[], object] | None:
    """Returns what binds the user's own configurables, such as an environment, in a worker process."""
    if not config.imports:
        return None
    text = config_text(config.imports, as_bindings({key: b.value for key, b in config.in_force().items()}))
    return functools.partial(gin.parse_config, text, skip_unknown=True)
