"""Writes the config that a run really uses, so that it can be repeated or resumed from that alone."""

import functools
import itertools
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import gin

from traxel import secrets
from traxel.cli.gin_config import hiding, internals
from traxel.cli.gin_config.bindings import Config, Key, is_macro, is_users_own, name_of
from traxel.cli.gin_config.references import Graph

CONFIG_NAME = "config.gin"
BEST_CONFIG_NAME = "best.gin"
HEADER = "# Written by Traxel: the bindings and defaults that this run uses."

_STRING = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
# Python shows an infinity as `inf`, and -1j as `(-0-1j)`. gin reads neither.
_UNREADABLE = re.compile(rf"{_STRING.pattern}|(?<![\w%@./])inf(?=j?\b)|(?<=\()-0(?=-)")


def defaults_beside(graph: Graph) -> dict[Key, object]:
    """Returns the defaults of whatever has been called, so that a later change of default cannot alter the run.

    A secret that is a default stays in the code, where a resume finds it again.
    """
    return {
        ("", configurable, parameter): value
        for (scope, configurable), arguments in internals.calls_so_far().items()
        for parameter, value in arguments.items()
        if not configurable.startswith("gin.")
        and graph.key_for((scope, configurable), parameter) not in graph.in_force
        and secrets.redact(value, parameter) == value
    }


def imports_for(config: Config, keys: Iterable[Key]) -> list[str]:
    """Adds the modules of the user's configurables, since one may have come in by an id such as 'my_envs:Maze-v0'."""
    modules = (internals.wrapped_and_wrapper(key[1])[0].__module__ for key in keys if is_users_own(key[1]))
    imported = {"__main__", *map(internals.module_of, config.imports)}
    added = [module for module in modules if module not in imported and module in sys.modules]
    return list(dict.fromkeys([*config.imports, *(f"import {module}" for module in added)]))


def as_bindings(values: Mapping[Key, object]) -> dict[str, str]:
    """Returns the text of each value without its secrets, with macros first and the rest grouped by configurable."""
    return hiding.in_bindings(_with_secrets(values))


def _with_secrets(values: Mapping[Key, object]) -> dict[str, str]:
    keys = sorted(values, key=lambda key: (not is_macro(key), name_of(key).lower()))
    return {name_of(key): repr(values[key]) for key in keys}


def config_text(imports: Sequence[str], bindings: Mapping[str, str], notes: Iterable[object] = ()) -> str:
    def as_lines(names: Iterable[str]) -> list[str]:
        return [f"{name} = {_readable(bindings[name])}" for name in names]

    # A module may query a macro as it is imported. One that refers to something may need that module.
    macros = {name: text for name, text in bindings.items() if "." not in name}
    early = {name: text for name, text in macros.items() if not re.search("[@%]", _STRING.sub("", text))}
    groups = itertools.groupby((name for name in bindings if name not in early), lambda name: name.rpartition(".")[0])
    comments = [f"# {line}" for note in notes for line in secrets.redact_text(str(note)).splitlines()]
    blocks = [comments, as_lines(early), list(dict.fromkeys(imports)), *(as_lines(group) for _, group in groups)]
    body = "".join("\n" + "\n".join(block) + "\n" for block in blocks if block)
    return f"{_first_line(body)}\n{body}"


def _readable(text: str) -> str:
    return _UNREADABLE.sub(lambda found: {"inf": "1e999", "-0": ""}.get(found[0], found[0]), text)


def is_unedited(text: str) -> bool:
    """Whether a config is just as Traxel wrote it. Once edited, it is the user's and is checked as such."""
    first_line, _, body = text.partition("\n")
    return first_line == _first_line(body)


def _first_line(body: str) -> str:
    return f"{HEADER} ({zlib.crc32(body.encode(errors='replace')):08x})"


def worker_setup(config: Config) -> Callable[[], object] | None:
    """Returns what gives a worker process the bindings for the user's own code, such as an environment."""
    values = config.values()
    if not config.imports and not any(map(is_macro, values)):
        return None
    return functools.partial(gin.parse_config, config_text(config.imports, _with_secrets(values)), skip_unknown=True)
