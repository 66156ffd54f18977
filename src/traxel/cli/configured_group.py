"""A group of runs, as a gin config, `--n_seeds` and `--sweep` describe it."""

import argparse
import time
from pathlib import Path

import gin

from traxel.cli import terminal
from traxel.cli.configured_run import ConfiguredRun, read_run_config, write_config
from traxel.cli.gin_config import writing
from traxel.cli.gin_config.bindings import Config, Source
from traxel.cli.sweeps import read_axes
from traxel.errors import UsageError
from traxel.groups.grid import Point
from traxel.groups.training import FOLDERS_OF_EACH_RUN, GroupTraining, Member
from traxel.results.groups import Group
from traxel.settings import checks
from traxel.trainer import Trainer
from traxel.trainer.settings import Budget


class _OpenRun(ConfiguredRun):
    """Keeps its trainer open for the group to run."""

    def train(self, trainer: Trainer, steps: int | None, n_epochs: int | None) -> None:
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
        first_seed, in_force = _bound_seed(config), config.in_force()
        self._config_text = writing.config_text(
            config.imports, writing.as_bindings({key: b.value for key, b in in_force.items()})
        )
        self._own_folders = [
            b for key, b in in_force.items() if key[2] in FOLDERS_OF_EACH_RUN and isinstance(b.value, str)
        ]
        axes = read_axes(sweeps, config.imports)
        for choice, *_ in axes:
            if (bound := in_force.get(choice.key)) and bound.source is Source.COMMAND_LINE:
                raise UsageError(f"{bound.place} would be ignored, because {bound.name} is swept. Leave one out.")
        self._metrics: dict[str, list[tuple[str, float]]] = {}
        super().__init__(folder, stored, first_seed, n_seeds, axes, list(sweeps))

    def _make_member(self, name: str, point: Point, seed: int) -> Member:
        bindings = [
            *self._flags.config,
            *(f"{b.name} = {f'{b.value}/{name}'!r}" for b in self._own_folders),
            *(choice.binding for choice in point),
            f"{self._entry_point}.random_seed = {seed}",
        ]
        config = read_run_config(self._entry_point, self._folder, self._flags.config_file, bindings)
        run = _OpenRun(config, self._entry_point)
        with terminal.only_warnings(applies=self._has_begun):
            trainer = run.run(self._folder / name)
        return Member(trainer, run.budget, lambda: _bind(point), run.hide_progress, run.close)

    def _on_begun(self) -> None:
        write_config(self._storage, self._config_text)

    def _on_ended(self, name: str, trainer: Trainer) -> None:
        self._metrics[name] = terminal.headline_metrics(trainer)

    def _on_all_ended(self) -> None:
        scores = {
            point: [self._metrics[name] for name in names if name in self._metrics]
            for point, names in self.group.members.items()
        }
        terminal.show_group_summary(self._folder, scores, self._seeds, time.monotonic() - self._start_time)


def _bind(point: Point) -> None:
    """gin has one config for all, and a configurable may be called whenever a trainer traces something."""
    for choice in point:
        gin.bind_parameter(choice.key, choice.value)


def _bound_seed(config: Config) -> int | None:
    seeds = [
        b.value for key, b in config.in_force().items() if key[2] == "random_seed" and key[1].startswith("traxel.")
    ]
    return checks.optional(checks.check_natural)("random_seed", seeds[-1] if seeds else None)
