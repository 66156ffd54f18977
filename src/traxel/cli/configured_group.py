"""A group of runs, as a gin config, `--n_seeds` and `--sweep` describe it."""

import argparse
import time
from pathlib import Path

from traxel.cli import terminal
from traxel.cli.configured_members import ConfiguredMembers, naming
from traxel.cli.sweeps import as_axis, read_sweeps
from traxel.groups.training import GroupTraining
from traxel.results.groups import MANIFEST, Group
from traxel.settings import checks
from traxel.trainer import Trainer


class ConfiguredGroup(GroupTraining):
    """`stored` is the folder's own group, which stands in for flags that are left out."""

    def __init__(self, entry_point: str, folder: Path, flags: argparse.Namespace, stored: Group | None) -> None:
        self._start_time = time.monotonic()
        sweeps = flags.sweep or (stored.sweeps if stored else [])
        n_seeds = checks.check_count(
            "--n_seeds", (stored.n_seeds if stored else 1) if flags.n_seeds is None else flags.n_seeds
        )
        stored_runs = [folder / name for name in stored.folders()] if stored else []
        self._members = members = ConfiguredMembers(entry_point, folder, flags, stored_runs)
        using_sweeps = naming(folder / MANIFEST, is_stored=bool(sweeps and not flags.sweep))
        with using_sweeps():
            swept = read_sweeps(sweeps, members.config)
        members.vary(swept, "swept", MANIFEST, using_sweeps)
        self._metrics: dict[str, dict[str, float]] = {}
        super().__init__(members, folder, stored, members.first_seed, n_seeds, list(map(as_axis, swept)), list(sweeps))

    def _on_begun(self) -> None:
        if self._stored is None:
            self._members.write_config()

    def _on_ended(self, name: str, trainer: Trainer) -> None:
        self._metrics[name] = terminal.final_scores(trainer)

    def _on_all_ended(self) -> None:
        terminal.show_group_summary(self._folder, self.group, self._metrics, time.monotonic() - self._start_time)
