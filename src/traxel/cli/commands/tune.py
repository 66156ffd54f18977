"""`traxel tune`."""

import argparse
import logging
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traxel.cli import terminal
from traxel.cli.configured_members import ConfiguredMembers, naming
from traxel.cli.configured_run import find_entry_point, prepare
from traxel.cli.gin_config import writing
from traxel.cli.gin_config.writing import BEST_CONFIG_NAME
from traxel.cli.printing import show_table
from traxel.cli.sweeps import read_search
from traxel.errors import UsageError
from traxel.groups.members import quietly
from traxel.studies import records, reports
from traxel.studies.opening import StudySettings
from traxel.studies.records import Trial
from traxel.studies.space import point_of
from traxel.studies.tuning import Tuning
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import storage_at
from traxel.urls import is_remote


def run_tune(flags: argparse.Namespace) -> None:
    start_time = time.monotonic()
    folder = prepare(flags)
    with quietly(logging.ERROR):  # The config is about to be read again.
        entry_point = find_entry_point(folder, flags.config_file, flags.config)
    result = _ConfiguredTuning(entry_point, folder, flags).run()
    title = f"Finished in {terminal.duration(time.monotonic() - start_time)}. Trial {result['trial']} is the best."
    show_table(_summary(folder, entry_point, result), title)


class _ConfiguredTuning(Tuning):
    def __init__(self, entry_point: str, folder: Path, flags: argparse.Namespace) -> None:
        stored = records.read_study(folder)
        if not (search := flags.search or (stored.search if stored else [])):
            raise UsageError("There is nothing to search. Add, say, --search='PPO.learning_rate=log(1e-5, 1e-2)'.")
        self._members = members = ConfiguredMembers(entry_point, folder, flags, [])
        members.shows_progress = False
        using_search = naming(folder / layout.STUDY, is_stored=not flags.search)
        with using_search():
            searched, space = read_search(search, members.config)
        bindings = members.vary(searched, "searched", layout.STUDY, using_search)
        given = {name: getattr(flags, name) for name in ("n_trials", "n_seeds", "n_final_seeds", "prune")}
        settings = StudySettings(**given, highest=flags.highest, lowest=flags.lowest, random_seed=members.first_seed)
        super().__init__(members, folder, space, settings, bindings)

    def _on_begun(self) -> None:
        self._members.write_config()

    def _on_best(self, trial: Trial) -> None:
        """It binds no seed, since the study's are the ones that the settings were chosen on."""
        point, storage = point_of(self._space, trial.params), storage_at(self._folder)
        note = f"Trial {trial.number} was the best of a search over {', '.join(choice.name for choice in point)}."
        text = self._members.text_at(point, note)
        if BEST_CONFIG_NAME in storage.list(""):
            old = storage.read(BEST_CONFIG_NAME)
            if not writing.is_unedited(old.decode(errors="replace")):
                records.write_file(self._folder, f"{BEST_CONFIG_NAME}.edited", old)
        records.write_file(self._folder, BEST_CONFIG_NAME, text.encode())


def _summary(folder: Path, entry_point: str, result: Mapping[str, Any]) -> list[tuple[str, str]]:
    fresh, shares = result["fresh_score"], result["importances"]
    interval = f", 95% interval {fresh['low']:.4g} to {fresh['high']:.4g}" if fresh["n_runs"] > 1 else ""
    failed = f"; {result['n_failed_seeds']} more failed" if result["n_failed_seeds"] else ""
    best = folder / BEST_CONFIG_NAME
    config = shlex.quote(f"--config_file={BEST_CONFIG_NAME if is_remote(folder) else best}")
    return [
        *(
            (name, repr(value) + (f" (importance {shares[name]:.2f})" if shares else ""))
            for name, value in result["settings"].items()
        ),
        ("score", f"the {result['best_is']} {result['metric']}"),
        ("in the search", f"{result['search_score']:.4g}"),
        (f"on {fresh['n_runs']} fresh seeds", f"{fresh['iqm']:.4g}{interval}{failed}"),
        ("their runs", str(folder / result["group"])),
        ("all trials", f"{folder / reports.TABLE}, {folder / reports.PICTURE}"),
        *([("download", str(best))] if is_remote(folder) else []),
        ("use it", f"traxel {entry_point.replace('_', '-')} {config} --output_dir=DIR"),
    ]
