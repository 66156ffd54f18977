"""One run, as a gin config describes it."""

from collections.abc import Sequence
from pathlib import Path

from traxel.cli import registry, terminal
from traxel.cli.gin_config import effects, internals, writing
from traxel.cli.gin_config.bindings import Config, Source
from traxel.cli.gin_config.errors import in_plain_words
from traxel.cli.gin_config.reading import add_default, read_config
from traxel.cli.gin_config.writing import CONFIG_NAME
from traxel.errors import RunError, UsageError
from traxel.trainer import Monitor, Trainer
from traxel.trainer.checkpoints.storage import Storage, storage_at, writable_by_chief


def read_run_config(entry_point: str, output_dir: Path, config_files: Sequence[str], bindings: Sequence[str]) -> Config:
    """Without files, it starts from the folder's own."""
    has_own_config = not config_files and CONFIG_NAME in _list_if_possible(output_dir)
    config = read_config(config_files, bindings, output_dir / CONFIG_NAME if has_own_config else None)
    _check_command(config, entry_point, list(registry.register_all()))
    if entry_point == "train_rl":
        # Python's default is the plain class, which would see no binding.
        add_default(config, "train_rl.trainer_class = @PPO")
    return config


class ConfiguredRun(Monitor):
    """Checks the config before training starts, records it, and shows the progress."""

    def __init__(self, config: Config, entry_point: str) -> None:
        self._config, self._entry_point = config, entry_point
        self._shows_progress = True
        self._seed_key = "", internals.matching_names(entry_point)[0], "random_seed"
        self._display: terminal.ProgressDisplay | None = None
        self.worker_setup = writing.worker_setup(config)

    def run(self, output_dir: Path) -> Trainer:
        with in_plain_words(self._config):
            return registry.register_all()[self._entry_point](output_dir, monitor=self)

    def on_ready(self, trainer: Trainer) -> None:
        effects.check_effects(self._config, users_own=False)
        self._values = writing.with_defaults(effects.bindings_to_keep(self._config))

    def bindings(self, trainer: Trainer) -> dict[str, str]:
        return writing.as_bindings(self._values | {self._seed_key: trainer.random_seed})

    def on_start(self, trainer: Trainer, final_step: int) -> None:
        assert trainer.output_dir is not None
        effects.check_effects(self._config, users_own=True)
        text = writing.config_text(self._config.imports, self.bindings(trainer), trainer.changes)
        write_config(writable_by_chief(trainer.output_dir), text)
        trainer.write_text("gin_config", text)
        if self._shows_progress:
            self._display = terminal.ProgressDisplay(trainer, final_step)

    def on_progress(self, trainer: Trainer) -> None:
        if self._display:
            self._display.update()

    def hide_progress(self) -> None:
        self._shows_progress = False

    def close(self) -> None:
        if self._display:
            self._display.close()


def _list_if_possible(folder: Path) -> list[str]:
    """A folder that cannot be opened is reported when the trainer locks it."""
    try:
        return storage_at(folder).list("")
    except OSError:
        return []


def write_config(folder: Storage, text: str) -> None:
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
