"""Reads gin files and command-line bindings, and hands them to gin."""

import logging
import re
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from traxel.cli import shipped
from traxel.cli.gin_config import files, internals, names, typos, writing
from traxel.cli.gin_config.bindings import Binding, Config, Key, Source
from traxel.errors import UsageError, suggest, summarize
from traxel.settings.checks import number
from traxel.trax_names import trax_hint

logger = logging.getLogger(__name__)

MAX_FILES = 100
"""The most files that one config may read, which also bounds how deep includes nest."""

# Optax takes any value for these, and trains badly without a word.
_OPTAX_RANGES = dict.fromkeys(["b1", "b2", "b3", "decay", "momentum", "rho"], number(0, 1)) | dict.fromkeys(
    ["eps", "eps_root", "weight_decay"], number(0)
)
_MANGLED_WINDOWS_PATH = re.compile(r"[A-Za-z]:(\\.*)?[\x00-\x1f]")


def read_config(config_files: Sequence[str], bindings: Sequence[str], own_config: Path | None = None) -> Config:
    """Replaces gin's config by the run's own `config.gin` if given, then the files, then the bindings."""
    gin.clear_config()
    reader = _Reader()
    if own_config:
        reader.read_file(own_config, Source.TOP_FILE)
    for name in config_files:
        reader.read_file(files.find(name, None, "--config_file"), Source.TOP_FILE)
    for binding in bindings:
        if mended := typos.mend(binding):
            logger.info("Reading --config=%s as %s", binding, mended)
        reader.read_text(mended or binding, Source.COMMAND_LINE, f"--config={binding}")
    _check_macros(reader.config)
    return reader.config


def add_default(config: Config, binding: str) -> None:
    """Binds a parameter that the config left unbound."""
    ((statement, place),) = _parse(binding, "the default", has_lines=False)
    key = statement.scope, names.resolve_configurable(statement.selector), statement.arg_name
    if key not in config.in_force():
        config.bindings.append(_bind(statement, Source.TRAXEL, place))


class _Reader:
    def __init__(self) -> None:
        self.config = Config()
        self._open_files: list[Path] = []
        self._n_files = 0

    def read_file(self, path: Path, source: Source) -> None:
        if path.resolve() in map(Path.resolve, self._open_files):
            cycle = " -> ".join(map(str, [*self._open_files, path]))
            raise UsageError(f"These files include each other in a cycle: {cycle}. Remove one include.")
        self._n_files += 1
        if self._n_files > MAX_FILES:
            raise UsageError(f"The config reads more than {MAX_FILES} files, the limit. Merge some.")
        self._open_files.append(path)
        text = files.read_text(path)
        is_ours = path.resolve().parent == shipped.folder() or writing.is_unedited(text)
        self.read_text(text, Source.TRAXEL if is_ours else source, str(path))
        self._open_files.pop()

    def read_text(self, text: str, source: Source, origin: str) -> None:
        seen_here: dict[Any, Binding] = {}
        for statement, place in _parse(text, origin, has_lines=source is not Source.COMMAND_LINE):
            if isinstance(statement, config_parser.IncludeStatement):
                including = self._open_files[-1] if self._open_files else None
                self.read_file(files.find(statement.filename, including, place), Source.INCLUDED_FILE)
            elif isinstance(statement, config_parser.ImportStatement):
                _import(statement, place)
                self.config.imports.append(statement.format())
            elif isinstance(statement, config_parser.BindingStatement):
                binding = _bind(statement, source, place)
                if earlier := seen_here.get(binding.key):
                    logger.warning(
                        "%s is bound twice: %r from %s replaces %r from %s.",
                        *(binding.name, binding.value, place, earlier.value, earlier.place),
                    )
                seen_here[binding.key] = binding
                self.config.bindings.append(binding)


def _parse(text: str, origin: str, has_lines: bool) -> Iterator[tuple[Any, str]]:
    """Parses a statement only when asked for it, since an import may register what the next one names."""

    def place(line_number: int) -> str:
        return f"{origin}, line {line_number}" if has_lines else origin

    lines = text.split("\n")
    parser, start = None, 1
    while True:
        while start < len(lines) and not lines[start - 1].partition("#")[0].strip():
            start += 1
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of escapes in each literal.
                parser = parser or config_parser.ConfigParser(text + "\n", names.CheckedReferences())
                statement = parser.parse_statement()
        except UsageError as error:
            raise UsageError(f"{place(start)}: {error}") from error
        except (
            SyntaxError,
            ValueError,
            TypeError,
            tokenize.TokenError,
            RecursionError,
            MemoryError,
        ) as error:
            # An open bracket shows only at the file's end, so it is blamed on its statement's first line.
            at = getattr(error, "lineno", None) or start
            at = at if at <= len(lines) and lines[at - 1].strip() else min(start, len(lines))
            line = lines[at - 1].strip()
            raise UsageError(f"{place(at)}: cannot parse `{line:.200}`. {typos.explain(line[:2000])}") from error
        if statement is None:
            return
        yield statement, place(statement.location.line_num)
        start = max(parser.current_token.start[0], 1)


def _import(statement: Any, place: str) -> None:
    if statement.module.startswith("__gin__"):
        raise UsageError(f"{place}: dynamic registration is not supported. Mark your code @gin.configurable.")
    if statement.module.partition(".")[0] == "trax":
        raise UsageError(f"{place}: Traxel's names need no import.{trax_hint(statement.module)}")
    try:
        gin.parse_config(statement.format())
    except ImportError as error:
        raise UsageError(
            f"{place}: cannot import {statement.module} ({summarize(error)}). "
            "It must be installed, or in the working directory."
        ) from error


def _bind(statement: Any, source: Source, place: str) -> Binding:
    scope, selector, parameter, value, _ = statement
    try:
        if isinstance(value, str) and _MANGLED_WINDOWS_PATH.match(value):
            raise UsageError(f"the path {value!r} holds a control character. Write it with forward slashes.")
        if parameter:
            key = scope, names.resolve_configurable(selector), parameter
            names.check_parameter(*key[1:])
            _check_optax_range(key, value)
        else:
            key = f"{scope}/{selector}".removeprefix("/"), internals.MACRO, "value"
        gin.bind_parameter(key, value)
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from error
    return Binding(key, value, source, place)


def _check_optax_range(key: Key, value: Any) -> None:
    _, configurable, parameter = key
    is_literal = isinstance(value, int | float | str)
    if configurable.startswith("optax.") and parameter in _OPTAX_RANGES and is_literal:
        _OPTAX_RANGES[parameter](f"{configurable}.{parameter}", value)


def _check_macros(config: Config) -> None:
    bindings = config.in_force().values()
    macros = {binding.name: binding for binding in bindings if binding.key[1] == internals.MACRO}

    def check(binding: Binding, trail: list[str]) -> None:
        for name, configurable in (reference.config_key for reference in internals.references_in(binding.value)):
            if configurable != internals.MACRO:
                continue
            if name not in macros:
                raise UsageError(f"{binding.place}: the macro %{name} is never given a value.{suggest(name, macros)}")
            if name in trail:
                raise UsageError(f"{binding.place}: macros refer to each other: {' -> '.join([*trail, name])}.")
            check(macros[name], [*trail, name])

    for binding in bindings:
        check(binding, [])
