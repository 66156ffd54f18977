"""`traxel train` and `traxel train-rl`."""

import argparse
import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from traxel.cli import registry, terminal
from traxel.cli.compilation_cache import use_compilation_cache
from traxel.cli.gin_config import effects, internals, writing
from traxel.cli.gin_config.bindings import Config, Source
from traxel.cli.gin_config.reading import add_default, read_config
from traxel.errors import RunError, TraxelError, UsageError, summarize
from traxel.settings.checks import local_path
from traxel.trainer import Monitor, Trainer
from traxel.trainer.checkpoints.storage import LocalStorage

_CONFIG_NAME = "config.gin"
_MISSING_BINDING = re.compile(
    r"(\w+)(?:\.__init__)?\(\) missing \d+ required [^:]*: (.*)\n(?:.*\n){0,3}?  In call to configurable '\1'"
)


def run_training(flags: argparse.Namespace) -> None:
    start_time = time.monotonic()
    output_dir = local_path("--output_dir", flags.output_dir)
    if not {"", str(Path.cwd())} & set(sys.path):
        sys.path.append(str(Path.cwd()))
    with terminal.showing_messages():
        use_compilation_cache()
        entry_points = registry.register_all()
        entry_point = flags.command.replace("-", "_")
        has_own_config = not flags.config_file and _CONFIG_NAME in _list_if_possible(output_dir)
        config = read_config(flags.config_file, flags.config, output_dir / _CONFIG_NAME if has_own_config else None)
        _check_command(config, entry_point, list(entry_points))
        if entry_point == "train_rl":
            # Python's default is the plain class, which would see no binding.
            add_default(config, "train_rl.trainer_class = @PPO")
        with contextlib.closing(_ConfiguredRun(config, entry_point)) as monitor, _in_plain_words(config):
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
        if _CONFIG_NAME in folder.list("") and not (old := folder.read(_CONFIG_NAME)).startswith(
            writing.HEADER.encode()
        ):
            folder.write(f"{_CONFIG_NAME}.original", old)  # The user wrote this one.
        folder.write(_CONFIG_NAME, text.encode())
    except OSError as error:
        raise RunError(f"Cannot write {folder.locate(_CONFIG_NAME)}: {error.strerror}. Nothing was trained.") from error


def _check_command(config: Config, entry_point: str, entry_points: list[str]) -> None:
    bound = {internals.short_name(key[1]) for key in config.in_force()}
    from_files = {internals.short_name(b.key[1]) for b in config.bindings if b.source is not Source.COMMAND_LINE}
    for other in entry_points:
        if other in (from_files or bound) and entry_point not in (from_files or bound):
            raise UsageError(f"This config binds {other}, so it is for `traxel {other.replace('_', '-')}`. Run that.")
    if not bound:
        raise UsageError(
            f"There is nothing to train: the folder has no {_CONFIG_NAME} to go on from, and no config was "
            "given. Add --config_file; `traxel configs` lists the shipped ones."
        )


@contextlib.contextmanager
def _in_plain_words(config: Config) -> Iterator[None]:
    """Strips the call stack that gin appends to messages, and says where a refused value was bound."""
    try:
        yield
    except TraxelError as error:
        message = str(error).partition("\n  In call to configurable")[0]
        first_word = message.removeprefix("Each of ").partition(" ")[0].rpartition(".")[2]
        places = [binding.place for key, binding in config.in_force().items() if key[2] == first_word]
        where = f"{places[0]}: " if len(places) == 1 else ""
        raise (UsageError if isinstance(error, UsageError) else RunError)(where + message) from error
    except (TypeError, ValueError, RuntimeError) as error:
        if missing := _MISSING_BINDING.match(str(error)):
            name, parameters = missing.groups()
            raise UsageError(
                f"{name} needs a value for {parameters}. Bind it; or if {name} is meant to be handed over "
                "uncalled, as an optimizer, a loss and a trainer are, drop the parentheses."
            ) from error
        if str(error).startswith("Required bindings"):
            raise UsageError(str(error).partition("\n")[0]) from error
        innermost = re.search(r"In call to configurable '(\w+)'", str(error))
        if innermost and f"optax.{innermost[1]}" in internals.full_names():
            raise UsageError(f"optax.{innermost[1]} refuses its bindings ({summarize(error)}).") from error
        raise
