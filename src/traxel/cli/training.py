"""`traxel train` and `traxel train-rl`."""

import argparse
import contextlib
import time
from pathlib import Path

from traxel.cli import registry, terminal
from traxel.cli.gin_config import effects, internals, writing
from traxel.cli.gin_config.bindings import Config, Source
from traxel.cli.gin_config.errors import in_plain_words
from traxel.cli.gin_config.reading import add_default, read_config
from traxel.cli.gin_config.writing import CONFIG_NAME
from traxel.errors import RunError, UsageError
from traxel.settings.checks import local_path
from traxel.trainer import Monitor, Trainer
from traxel.trainer.checkpoints.storage import LocalStorage


def run_training(flags: argparse.Namespace) -> None:
    start_time = time.monotonic()
    output_dir = local_path("--output_dir", flags.output_dir)
    entry_points = registry.register_all()
    entry_point = flags.command.replace("-", "_")
    has_own_config = not flags.config_file and CONFIG_NAME in _list_if_possible(output_dir)
    config = read_config(flags.config_file, flags.config, output_dir / CONFIG_NAME if has_own_config else None)
    _check_command(config, entry_point, list(entry_points))
    if entry_point == "train_rl":
        # Python's default is the plain class, which would see no binding.
        add_default(config, "train_rl.trainer_class = @PPO")
    with contextlib.closing(_ConfiguredRun(config, entry_point)) as monitor, in_plain_words(config):
        trainer = entry_points[entry_point](output_dir, monitor=monitor)
    terminal.show_summary(trainer, time.monotonic() - start_time)


class _ConfiguredRun(Monitor):
    """Checks the config before training starts, records it, and shows the progress."""

    def __init__(self, config: Config, entry_point: str) -> None:
        self._config = config
        self._seed_key = "", internals.matching_names(entry_point)[0], "random_seed"
        self._display: terminal.ProgressDisplay | None = None
        self.worker_setup = writing.worker_setup(config)

    def on_ready(self, trainer: Trainer) -> None:
        effects.check_effects(self._config, users_own=False)
        self._values = writing.with_defaults(effects.bindings_to_keep(self._config))

    def bindings(self, trainer: Trainer) -> dict[str, str]:
        return writing.as_bindings(self._values | {self._seed_key: trainer.random_seed})

    def on_start(self, trainer: Trainer, final_step: int) -> None:
        assert trainer.output_dir is not None
        effects.check_effects(self._config, users_own=True)
        text = writing.config_text(self._config.imports, self.bindings(trainer), trainer.changes)
        _write_config(LocalStorage(trainer.output_dir), text)
        trainer.write_text("gin_config", text)
        self._display = terminal.ProgressDisplay(trainer, final_step)

    def on_progress(self, trainer: Trainer) -> None:
        if self._display:
            self._display.update()

    def close(self) -> None:
        if self._display:
            self._display.close()


def _list_if_possible(folder: Path) -> list[str]:
    """A folder that cannot be opened is reported when the trainer locks it."""
    try:
        return LocalStorage(folder).list("")
    except OSError:
        return []


def _write_config(folder: LocalStorage, text: str) -> None:
    try:
        if CONFIG_NAME in folder.list("") and not (old := folder.read(CONFIG_NAME)).startswith(writing.HEADER.encode()):
            folder.write(f"{CONFIG_NAME}.original", old)  # The user wrote this one.
        folder.write(CONFIG_NAME, text.encode())
    except OSError as error:
        raise RunError(f"Cannot write {folder.locate(CONFIG_NAME)}: {error.strerror}. Nothing was trained.") from error


def _check_command(config: Config, entry_point: str, entry_points: list[str]) -> None:
    bound = {internals.short_name(key[1]) for key in config.in_force()}
    from_files = {internals.short_name(b.key[1]) for b in config.bindings if b.source is not Source.COMMAND_LINE}
    for other in entry_points:
        if other in (from_files or bound) and entry_point not in (from_files or bound):
            raise UsageError(f"This config binds {other}, so it is for `traxel {other.replace('_', '-')}`. Run that.")
    if not bound:
        raise UsageError(
            f"There is nothing to train: the folder has no {CONFIG_NAME} to go on from, and no config was "
            "given. Add --config_file; `traxel configs` lists the shipped ones."
        )
