"""One run, as a gin config describes it."""

import argparse
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from traxel import imports
from traxel.cli import registry, terminal
from traxel.cli.gin_config import budgets, hiding, inheritance, internals, references, writing
from traxel.cli.gin_config.bindings import TRAIN, Config, Key, Source, is_macro, name_of
from traxel.cli.gin_config.effects import Effects
from traxel.cli.gin_config.errors import in_plain_words
from traxel.cli.gin_config.parsing import files
from traxel.cli.gin_config.reading import read_binding, read_config
from traxel.cli.gin_config.recorded import recorded_bindings, refuse_run_without_inherited
from traxel.cli.gin_config.user_code import UserCode
from traxel.cli.gin_config.writing import CONFIG_NAME
from traxel.errors import RunError, UsageError
from traxel.settings.checks import path_or_url
from traxel.supervised.training import own_settings_of_train
from traxel.trainer import Monitor, Trainer
from traxel.trainer.storage.backends import Storage, list_if_possible, writable_by_chief

logger = logging.getLogger(__name__)

_ENVIRONMENT_IDS = ("env_name", "train_env", "eval_env")


def prepare(flags: argparse.Namespace) -> Path:
    """Makes every name known that a training command's config may use, and returns its folder."""
    imports.import_modules(flags.imports)
    flags.config = [*(f"import {name}" for name in flags.imports), *flags.config]  # For config.gin and the workers.
    output_dir = path_or_url("--output_dir", flags.output_dir)
    registry.register_all()
    return output_dir


def read_run_config(entry_point: str, output_dir: Path, config_files: Sequence[str], bindings: Sequence[str]) -> Config:
    """Without files, it starts from the folder's own."""
    config = _read(output_dir, config_files, bindings)
    _check_command(config, entry_point, list(registry.register_all()))
    if entry_point == "train_rl":
        # Python's default is the plain class, which would see no binding.
        default = read_binding("train_rl.trainer_class = @PPO", Source.TRAXEL, "the default")
        if default.key not in config.in_force():
            config.add(default)
    _import_environments(config)
    graph, code = references.Graph(config), UserCode(config)
    referred_to = graph.reachable_from(graph.in_force.values())
    hiding.require(config, lambda key: not is_macro(key) or key in referred_to or code.may_query(key))
    return config


def find_entry_point(output_dir: Path, config_files: Sequence[str], bindings: Sequence[str]) -> str:
    """For a command that takes either kind of config. The first that is bound decides, so a file goes first."""
    bound = [internals.short_name(binding.key[1]) for binding in _read(output_dir, config_files, bindings).bindings]
    return next((name for name in bound if name in registry.register_all()), "train")


def _read(output_dir: Path, config_files: Sequence[str], bindings: Sequence[str]) -> Config:
    has_own_config = not config_files and CONFIG_NAME in list_if_possible(output_dir)
    return read_config(config_files, bindings, output_dir / CONFIG_NAME if has_own_config else None)


class ConfiguredRun(Monitor):
    """Checks the config before training starts, records it, and shows the progress."""

    def __init__(self, config: Config, entry_point: str) -> None:
        self._config, self._entry_point = config, entry_point
        self._shows_progress = True
        self._has_checked = False
        self._seed_key = "", internals.matching_names(entry_point)[0], "random_seed"
        self._display: terminal.ProgressDisplay | None = None
        self.worker_setup = writing.worker_setup(config)

    def run(self, output_dir: Path) -> Trainer:
        references.check_required(self._config.in_force().values())
        with in_plain_words(self._config):
            self._recorded = recorded_bindings(self._config, [output_dir])
            refuse_run_without_inherited(self._config, [output_dir])
            budgets.fit_decays(self._config, self._recorded, output_dir / CONFIG_NAME)
            inheritance.pass_down(self._config)
            return registry.register_all()[self._entry_point](output_dir, monitor=self)

    def on_ready(self, trainer: Trainer) -> None:
        self._code, self._has_checked = UserCode(self._config), True
        inheritance.check_arrived(self._config, trainer)
        effects = Effects(self._config, self._code)
        effects.check()
        # The seed is written once, as the entry point's.
        self._kept = [binding for binding in effects.bindings_to_keep() if not _is_a_trainers_seed(binding.key)]
        self._defaults = self._defaults_in_use(trainer)
        self._defaults |= self._earlier_defaults(trainer)
        self._values = self._defaults | {binding.key: binding.value for binding in self._kept}

    def train(self, trainer: Trainer, steps: int | None, n_epochs: int | None) -> None:
        self.check_was_passed_on(trainer)
        super().train(trainer, steps, n_epochs)

    def check_was_passed_on(self, trainer: Trainer) -> None:
        """A constructor that has dropped this monitor has dropped the seed and the bindings beside it."""
        if not self._has_checked:
            with trainer:
                raise UsageError(
                    f"{type(trainer).__name__} would train without the config's settings, because its constructor does "
                    "not pass them on. Give the base's constructor all of **kwargs, monitor included."
                )

    def bindings(self, trainer: Trainer) -> dict[str, str]:
        return writing.as_bindings(self._values | {self._seed_key: trainer.random_seed})

    def defaults(self, trainer: Trainer) -> Collection[str]:
        return {name_of(key) for key in self._defaults if key != self._seed_key}

    def on_start(self, trainer: Trainer, final_step: int) -> None:
        assert trainer.output_dir is not None
        Effects(self._config, self._code).check()  # The environments have been reset since, which calls more.
        bindings = self.bindings(trainer)
        text = writing.config_text(writing.imports_for(self._config, self._values), bindings, trainer.changes)
        write_config(writable_by_chief(trainer.output_dir), text)
        trainer.write_text("gin_config", text)
        if self._shows_progress:
            if variables := hiding.variables_for(self._kept, bindings):
                logger.info("%s holds no secret. To resume from it alone, set %s.", CONFIG_NAME, ", ".join(variables))
            self._display = terminal.ProgressDisplay(trainer, final_step)

    def on_progress(self, trainer: Trainer) -> None:
        if self._display:
            self._display.update()

    def report_uncalled(self, trainer: Trainer) -> None:
        """Only the end of training shows that the user's code did not call what it might have."""
        if self._display and not trainer.settings.get("n_workers"):
            for binding in Effects(self._config, self._code).awaited:
                if binding.source is not Source.TRAXEL:
                    logger.warning("%s: %s has had no effect: nothing has called it yet.", binding.place, binding.name)

    def hide_progress(self) -> None:
        self._shows_progress = False

    def close(self) -> None:
        if self._display:
            self._display.close()

    def _defaults_in_use(self, trainer: Trainer) -> dict[Key, object]:
        """A default of `train` that is written down counts as given, and would then override the class's own."""
        graph = references.Graph(self._config)
        defaults = inheritance.defaults_behind_kwargs(graph, trainer) | writing.defaults_beside(graph)
        if any(key[1:] == (TRAIN, "trainer_class") for key in graph.in_force):
            own = own_settings_of_train(type(trainer))
            defaults = {key: value for key, value in defaults.items() if key[1] != TRAIN or key[2] in own}
        return {key: value for key, value in defaults.items() if not _is_a_trainers_seed(key)}

    def _earlier_defaults(self, trainer: Trainer) -> dict[Key, object]:
        """Where a default has changed since the run began, the trainer keeps the old value, so the config does too."""
        recorded, settings = self._recorded or {}, trainer.settings
        own = [key for key in self._defaults if key[1].endswith(f".{settings['trainer']}") and key[2] in settings]
        return {key: settings[key[2]] for key in own if recorded.get(name_of(key)) == repr(settings[key[2]])}


def _is_a_trainers_seed(key: Key) -> bool:
    return key[2] == "random_seed" and internals.is_trainer(key[1])


def write_config(folder: Storage, text: str) -> None:
    try:
        if CONFIG_NAME in folder.list("") and not (old := folder.read(CONFIG_NAME)).startswith(writing.HEADER.encode()):
            _refuse_secrets(old, folder.locate(CONFIG_NAME))
            folder.write(f"{CONFIG_NAME}.original", old)  # The user wrote this one.
        folder.write(CONFIG_NAME, text.encode())
    except OSError as error:
        raise RunError(f"Cannot write {folder.locate(CONFIG_NAME)}: {error.strerror}. Nothing was trained.") from error


def _refuse_secrets(data: bytes, place: str) -> None:
    """It can be neither kept nor dropped: it may be the user's only copy."""
    text = files.decode(data, place)
    if hiding.Hider([text]).in_text(text) != text:
        raise UsageError(
            f"{place} holds a key or a password, and a run's folder must hold no secret. Nothing was trained. "
            "Move the file out of the folder, and give it as --config_file."
        )


def _import_environments(config: Config) -> None:
    """Gymnasium would import the module of an id such as 'my_envs:Maze-v0' without asking who chose it."""
    graph = references.Graph(config)
    ids = [binding for key, binding in graph.in_force.items() if key[2] in _ENVIRONMENT_IDS]
    for binding in graph.with_macros(ids):
        if binding.run_config:
            with imports.named_by(binding.run_config):
                for env in internals.items_in(binding.value):
                    imports.import_env_module(env)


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
