"""Opens the runs of a group or a study, from a gin config and the settings that vary."""

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import gin

from traxel import imports
from traxel.cli.configured_run import ConfiguredRun, read_run_config, write_config
from traxel.cli.gin_config import budgets, writing
from traxel.cli.gin_config.bindings import Binding, Config, Key, Source, is_macro
from traxel.cli.gin_config.recorded import recorded_bindings, refuse_run_without_inherited
from traxel.errors import UsageError
from traxel.groups.grid import Point
from traxel.groups.members import FOLDERS_OF_EACH_RUN, Member
from traxel.settings import checks
from traxel.trainer import Trainer
from traxel.trainer.settings import Budget
from traxel.trainer.storage.backends import writable_by_chief

Naming = Callable[[], contextlib.AbstractContextManager[None]]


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


class ConfiguredMembers:
    """Reads the config anew for each run.

    Attributes:
      config: Without the settings that vary.
      first_seed: The one that the config binds, if any.
      shows_progress: Whether a run draws its progress.
    """

    seeds_share_a_trace = True

    def __init__(self, entry_point: str, folder: Path, flags: argparse.Namespace, stored_runs: Sequence[Path]) -> None:
        self._entry_point, self._folder, self._flags = entry_point, folder, flags
        self.config = config = read_run_config(entry_point, folder, flags.config_file, flags.config)
        refuse_run_without_inherited(config, stored_runs)
        budgets.fit_decays(config, recorded_bindings(config, stored_runs))
        self.first_seed, self.shows_progress = _bound_seed(config), True
        # gin looks up a macro when it is copied.
        self._own_folders = {
            b.name: copy.deepcopy(b.value) for key, b in config.in_force().items() if key[2] in FOLDERS_OF_EACH_RUN
        }
        self._varied: list[Binding] = []
        self._using_varied: Naming = contextlib.nullcontext
        self._unwritten_config: str | None = None

    def vary(self, varied: list[Binding], verb: str, manifest: str, using: Naming) -> dict[str, str]:
        """Takes a binding of each setting's values, and the file that lists them. Returns the other bindings."""
        self._varied, self._using_varied, config = varied, using, self.config
        for binding in varied:
            if (bound := config.in_force().get(binding.key)) and bound.source is Source.COMMAND_LINE:
                fix = "Leave one out" + ", or move it to a gin file" * is_macro(bound.key)
                raise UsageError(f"{bound.place} would be ignored, because {bound.name} is {verb}. {fix}.")
        # A sweep may be what makes a macro secret. One that is swept needs some value for the config to be read.
        # A budget stays too, since decays are fitted to each run's in proportion to it.
        left_out = [b for b in varied if not (is_macro(b.key) or budgets.is_part_of_budget(b.key))]
        shown = writing.as_bindings(config.values() | {b.key: b.value for b in left_out})
        kept = {name: text for name, text in shown.items() if name not in [b.name for b in left_out]}
        notes = [f"{b.name} is {verb}: see {manifest}." for b in varied]
        self._unwritten_config = writing.config_text(config.imports, kept, notes)
        return kept

    def make(self, name: str, point: Point, seed: int) -> Member:
        folders = self._own_folders | {each.name: each.value for each in point if each.key[2] in FOLDERS_OF_EACH_RUN}
        own = {setting: f"{folder}/{name}" for setting, folder in folders.items() if isinstance(folder, str)}
        bindings = [
            *self._flags.config,
            *(choice.binding for choice in point if choice.name not in own),
            *(f"{setting} = {folder!r}" for setting, folder in own.items()),
            f"{self._entry_point}.random_seed = {seed}",
        ]
        with self._using_varied():
            config = read_run_config(self._entry_point, self._folder, self._flags.config_file, bindings)
            config.swept = self._varied
            run = _OpenRun(config, self._entry_point, self.write_config)
            trainer = run.run(self._folder / name)
        if not self.shows_progress:
            run.hide_progress()
        return Member(trainer, run.budget, lambda: _bind(point), run.hide_progress, run.close)

    def text_at(self, point: Point, note: str) -> str:
        """Returns the whole config of a point's runs, without a seed."""
        with self._using_varied():
            bindings = [*self._flags.config, *(choice.binding for choice in point)]
            config = read_run_config(self._entry_point, self._folder, self._flags.config_file, bindings)
        budgets.fit_decays(config, None)
        values = {key: value for key, value in config.values().items() if not _is_seed(key)}
        return writing.config_text(config.imports, writing.as_bindings(values), [note])

    def write_config(self) -> None:
        """An earlier config stays until a run trains with the new one."""
        if self._unwritten_config:
            write_config(writable_by_chief(self._folder), self._unwritten_config)
            self._unwritten_config = None


def naming(manifest: Path, is_stored: bool) -> Naming:
    """Stored values are bound as if the caller had typed them, but what they name is the folder's choice."""
    return functools.partial(imports.named_by, manifest) if is_stored else contextlib.nullcontext


def _bind(point: Point) -> None:
    """gin has one config for all, and a configurable may be called whenever a trainer traces something."""
    for choice in point:
        gin.bind_parameter(choice.key, choice.value)


def _is_seed(key: Key) -> bool:
    return key[2] == "random_seed" and key[1].startswith("traxel.")


def _bound_seed(config: Config) -> int | None:
    seeds = [b.value for key, b in config.in_force().items() if _is_seed(key)]
    return checks.optional(checks.check_natural)("random_seed", seeds[-1] if seeds else None)
