"""A group of runs, as a gin config, `--n_seeds` and `--sweep` describe it."""

import argparse
import contextlib
import copy
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path

import gin

from traxel import imports
from traxel.cli import terminal
from traxel.cli.configured_run import ConfiguredRun, read_run_config, write_config
from traxel.cli.gin_config import budgets, writing
from traxel.cli.gin_config.bindings import Config, Source, is_macro
from traxel.cli.gin_config.recorded import recorded_bindings, refuse_run_without_inherited
from traxel.cli.sweeps import as_axis, read_sweeps
from traxel.errors import UsageError
from traxel.groups.grid import Point
from traxel.groups.training import FOLDERS_OF_EACH_RUN, GroupTraining, Member, quietly
from traxel.results.groups import MANIFEST, Group
from traxel.settings import checks
from traxel.trainer import Trainer
from traxel.trainer.settings import Budget


class _OpenRun(ConfiguredRun):
    """Keeps its trainer open for the group to run, and calls `on_training` once that has steps to take."""

    def __init__(self, config: Config, entry_point: str, on_training: Callable[[], None]) -> None:
        super().__init__(config, entry_point)
        self._on_training = on_training

    def on_start(self, trainer: Trainer, final_step: int) -> None:
        super().on_start(trainer, final_step)
        self._on_training()

    def train(self, trainer: Trainer, steps: int | None, n_epochs: int | None) -> None:
        self.check_was_passed_on(trainer)
        self.budget = Budget(steps, n_epochs)


class ConfiguredGroup(GroupTraining):
    """`stored` is the folder's own group, which stands in for flags that are left out."""

    seeds_share_a_trace = True

    def __init__(self, entry_point: str, folder: Path, flags: argparse.Namespace, stored: Group | None) -> None:
        self._entry_point, self._flags, self._start_time = entry_point, flags, time.monotonic()
        sweeps = flags.sweep or (stored.sweeps if stored else [])
        n_seeds = checks.check_count(
            "--n_seeds", (stored.n_seeds if stored else 1) if flags.n_seeds is None else flags.n_seeds
        )
        config = read_run_config(entry_point, folder, flags.config_file, flags.config)
        members = [folder / name for name in stored.folders()] if stored else []
        refuse_run_without_inherited(config, members)
        budgets.fit_decays(config, recorded_bindings(config, members))
        first_seed, in_force = _bound_seed(config), config.in_force()
        # gin looks up a macro when it is copied.
        self._own_folders = {
            b.name: copy.deepcopy(b.value) for key, b in in_force.items() if key[2] in FOLDERS_OF_EACH_RUN
        }
        # A stored sweep is bound as if the caller had typed it, but what it names is the folder's choice.
        self._using_sweeps: Callable[[], contextlib.AbstractContextManager[None]] = (
            functools.partial(imports.named_by, folder / MANIFEST)
            if sweeps and not flags.sweep
            else contextlib.nullcontext
        )
        with self._using_sweeps():
            self._swept = read_sweeps(sweeps, config)
        axes = list(map(as_axis, self._swept))
        for choice, *_ in axes:
            if (bound := in_force.get(choice.key)) and bound.source is Source.COMMAND_LINE:
                raise UsageError(f"{bound.place} would be ignored, because {bound.name} is swept. Leave one out.")
        # A sweep may be what makes a macro secret. One that is swept needs some value for the config to be read.
        shown = writing.as_bindings(config.values() | {b.key: b.value for b in self._swept if not is_macro(b.key)})
        left_out = [b.name for b in self._swept if not is_macro(b.key)]
        self._unwritten_config: str | None = writing.config_text(
            config.imports,
            {name: text for name, text in shown.items() if name not in left_out},
            [f"{b.name} is swept: see {MANIFEST}." for b in self._swept],
        )
        self._metrics: dict[str, dict[str, float]] = {}
        super().__init__(folder, stored, first_seed, n_seeds, axes, list(sweeps))

    def _make_member(self, name: str, point: Point, seed: int) -> Member:
        folders = self._own_folders | {each.name: each.value for each in point if each.key[2] in FOLDERS_OF_EACH_RUN}
        own = {setting: f"{folder}/{name}" for setting, folder in folders.items() if isinstance(folder, str)}
        bindings = [
            *self._flags.config,
            *(choice.binding for choice in point if choice.name not in own),
            *(f"{setting} = {folder!r}" for setting, folder in own.items()),
            f"{self._entry_point}.random_seed = {seed}",
        ]
        with self._using_sweeps(), quietly(logging.WARNING if self._has_begun else logging.NOTSET):
            config = read_run_config(self._entry_point, self._folder, self._flags.config_file, bindings)
            config.swept = self._swept
            run = _OpenRun(config, self._entry_point, self._write_config)
            trainer = run.run(self._folder / name)
        return Member(trainer, run.budget, lambda: _bind(point), run.hide_progress, run.close)

    def _on_begun(self) -> None:
        if self._stored is None:
            self._write_config()

    def _write_config(self) -> None:
        """An earlier config stays until a run trains with the new one."""
        if self._unwritten_config:
            write_config(self._storage, self._unwritten_config)
            self._unwritten_config = None

    def _on_ended(self, name: str, trainer: Trainer) -> None:
        self._metrics[name] = terminal.final_scores(trainer)

    def _on_all_ended(self) -> None:
        terminal.show_group_summary(self._folder, self.group, self._metrics, time.monotonic() - self._start_time)


def _bind(point: Point) -> None:
    """gin has one config for all, and a configurable may be called whenever a trainer traces something."""
    for choice in point:
        gin.bind_parameter(choice.key, choice.value)


def _bound_seed(config: Config) -> int | None:
    seeds = [
        b.value for key, b in config.in_force().items() if key[2] == "random_seed" and key[1].startswith("traxel.")
    ]
    return checks.optional(checks.check_natural)("random_seed", seeds[-1] if seeds else None)
