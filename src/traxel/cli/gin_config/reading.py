"""Reads gin files and command-line bindings, and hands them to gin."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from traxel import imports, trax_names
from traxel.cli import shipped
from traxel.cli.gin_config import hiding, internals, references, writing
from traxel.cli.gin_config.bindings import Binding, Config, Key, Source
from traxel.cli.gin_config.parsing import files, names, typos
from traxel.cli.gin_config.parsing.statements import statements
from traxel.cli.gin_config.problems import Problems
from traxel.errors import UsageError, summarize
from traxel.settings.checks import number
from traxel.trainer.storage import layout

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
        reader.read_top_file(own_config, is_a_runs=True)
    for name in config_files:
        if path := reader.find(name, "--config_file"):
            reader.read_top_file(path, _is_a_runs_config(path))
    fixed = {binding: typos.fix(binding) for binding in bindings}
    for binding in bindings:
        place = f"--config={hiding.Hider([]).in_unchecked_text(binding)}"
        reader.read_text(fixed[binding] or binding, Source.COMMAND_LINE, place)
    config = reader.config
    references.check(config, reader.problems)
    reader.problems.raise_any()
    hide = hiding.Hider.of(config).in_text  # Only now is it known which macros are secret.
    config.bindings = [
        dataclasses.replace(b, place=hide(b.place)) if b.source is Source.COMMAND_LINE else b for b in config.bindings
    ]
    for binding in filter(fixed.get, fixed):
        logger.info("Reading %s as %s", hide(f"--config={binding}"), hide(str(fixed[binding])))
    for earlier, later in reader.repeats:
        old, new = (hide(f"{each.name} = {each.value!r}").partition(" = ")[2] for each in (earlier, later))
        logger.warning(
            "%s is bound twice: %s from %s replaces %s from %s.", later.name, new, later.place, old, earlier.place
        )
    hiding.reveal(config)
    return config


def read_binding(text: str, source: Source, place: str) -> Binding:
    """Checks one binding, and leaves gin's config as it is."""
    problems = Problems()
    parsed = [statement for statement, _ in statements(text, place, problems, has_lines=False)]
    problems.raise_any()
    with problems.at(place):
        if len(parsed) != 1 or not isinstance(parsed[0], config_parser.BindingStatement):
            raise UsageError("give one binding, of the form Name.parameter = value.")
        key = _checked_key(parsed[0])
    problems.raise_any()
    return Binding(key, parsed[0].value, source, place)


class _Reader:
    """Goes on after a mistake, unless all that follows would be refused because of it."""

    def __init__(self) -> None:
        self.config, self.problems = Config(), Problems()
        self.repeats: list[tuple[Binding, Binding]] = []
        self._open_files: list[Path] = []
        self._n_files = 0
        self._run_config: Path | None = None

    @property
    def _file(self) -> Path | None:
        return self._open_files[-1] if self._open_files else None

    def find(self, name: str, place: str) -> Path | None:
        with self.problems.at(place):
            return files.find(name, self._file)
        return None

    def read_top_file(self, path: Path, is_a_runs: bool) -> None:
        first = len(self.config.bindings)
        self._read_file(path, is_a_runs)
        in_force = self.config.in_force()
        for binding in self.config.bindings[first:]:
            last = in_force[binding.key]
            if binding.source is Source.FILE and last.source is Source.TRAXEL and _is_lost(binding, last):
                self.problems.add(
                    binding.place, f"{binding.name} has no effect: {last.place} replaces it. Move it below the include."
                )

    def read_text(self, text: str, source: Source, origin: str) -> None:
        seen_here: dict[Key, Binding] = {}
        for statement, place in statements(text, origin, self.problems, has_lines=source is not Source.COMMAND_LINE):
            if isinstance(statement, config_parser.IncludeStatement):
                if path := self.find(statement.filename, place):
                    self._read_file(path, _is_a_runs_config(path))
            elif isinstance(statement, config_parser.ImportStatement):
                self._import(statement, place)
            elif isinstance(statement, config_parser.BindingStatement):
                with self.problems.at(place):
                    binding = Binding(
                        _checked_key(statement), statement.value, source, place, self._file, self._run_config
                    )
                    self.config.add(binding)
                    if earlier := seen_here.get(binding.key):
                        self.repeats.append((earlier, binding))
                    seen_here[binding.key] = binding

    def _read_file(self, path: Path, is_a_runs: bool) -> None:
        if path.resolve() in map(Path.resolve, self._open_files):
            cycle = " -> ".join(map(str, [*self._open_files, path]))
            raise UsageError(f"These files include each other in a cycle: {cycle}. Remove one include.")
        self._n_files += 1
        if self._n_files > MAX_FILES:
            raise UsageError(f"The config reads more than {MAX_FILES} files, the limit. Merge some.")
        text = files.read_text(path)
        is_ours = path.resolve().parent == shipped.folder() or writing.is_unedited(text)
        outer = self._run_config
        self._run_config = outer or (path if is_a_runs else None)
        self._open_files.append(path)
        with imports.named_by(path) if is_a_runs else contextlib.nullcontext():
            self.read_text(text, Source.TRAXEL if is_ours else Source.FILE, str(path))
        self._open_files.pop()
        self._run_config = outer

    def _import(self, statement: Any, place: str) -> None:
        if statement.module.partition(".")[0] == "trax":
            self.problems.add(place, trax_names.statement(statement.module, "drop it: Traxel's names need no import"))
            return
        try:
            if statement.module.startswith("__gin__"):
                raise UsageError("dynamic registration is not supported. Mark your code @gin.configurable.")
            imports.import_module(statement.module)
        except UsageError as error:
            self.problems.add(place, error)
            self.problems.raise_any()
        except ImportError as error:
            why = f"({summarize(error)}). It must be installed, or in the working directory."
            self.problems.add(place, f"cannot import {statement.module} {why}")
            self.problems.raise_any()
        gin.parse_config(statement.format())
        self.config.imports.append(statement.format())


def _is_a_runs_config(path: Path) -> bool:
    beside = (path.parent / name for name in (layout.RECORD, layout.KEPT, "group.json", layout.STUDY))
    return path.name in (writing.CONFIG_NAME, writing.BEST_CONFIG_NAME) and any(each.exists() for each in beside)


def _is_lost(earlier: Binding, later: Binding) -> bool:
    """References compare equal whatever their scopes, so it goes by the text."""
    is_same_number = isinstance(earlier.value, int | float) and earlier.value == later.value
    return not (is_same_number or repr(earlier.value) in (repr(later.value), references.REQUIRED))


def _checked_key(statement: Any) -> Key:
    scope, selector, parameter, value, _ = statement
    if isinstance(value, str) and _MANGLED_WINDOWS_PATH.match(value):
        raise UsageError(f"the path {value!r} holds a control character. Write it with forward slashes.")
    if not parameter:
        return f"{scope}/{selector}".removeprefix("/"), internals.MACRO, "value"
    configurable = names.resolve_configurable(selector, parameter)
    if configurable.startswith("optax.") and parameter in _OPTAX_RANGES and isinstance(value, int | float | str):
        _OPTAX_RANGES[parameter](f"{configurable}.{parameter}", value)
    return scope, configurable, parameter
