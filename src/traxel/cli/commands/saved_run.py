"""The run that a command is pointed at, with the user's own code where that is needed."""

import argparse
import copy
import functools
import operator
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import gymnasium

from traxel import imports
from traxel.cli import registry
from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import Config
from traxel.cli.gin_config.errors import in_plain_words
from traxel.cli.gin_config.parsing import files
from traxel.cli.gin_config.reading import read_config
from traxel.cli.gin_config.references import Graph
from traxel.cli.gin_config.writing import CONFIG_NAME
from traxel.errors import UsageError, summarize
from traxel.inference.network_specs import NeedsModelError, is_stock
from traxel.inference.run_kinds import refuse_custom
from traxel.results.groups import read_group
from traxel.rl.envs.backends import backend_of
from traxel.rl.envs.registry import is_same_env
from traxel.rl.policy import Policy
from traxel.settings.checks import path_or_url
from traxel.supervised.trained.model import TrainedModel
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint

Result = TypeVar("Result")

# gin cannot parse a config whose imports are missing, which is when these have to answer.
_IMPORT = re.compile(r"^[ \t]*(import|from) ", re.MULTILINE)
_MACRO = re.compile(r"^[ \t]*[\w/]+[ \t]*=", re.MULTILINE)
_BOUND_CONFIGURABLE = re.compile(r"^[ \t]*(?:\w+/)*([\w.]+)\.\w+[ \t]*=", re.MULTILINE)


class SavedRun:
    """Reads the run's gin config, and so imports the user's modules, only for what a checkpoint cannot hold.

    A run that holds no network is refused, unless the command `takes_weights_alone`.

    Attributes:
      folder: The run's own folder, even if the command named a checkpoint or snapshot in it.
    """

    def __init__(self, flags: argparse.Namespace, place: Path | None = None, takes_weights_alone: bool = False) -> None:
        self._flags, place = flags, place or path_or_url("RUN", flags.run)
        if group := read_group(place):
            raise UsageError(f"{place} holds a group. Give one of its runs, such as {place / group.folders()[0]}.")
        self.checkpoint: Checkpoint = find_weights(place, flags.step).with_reading(path=place.resolve())
        if flags.model or not takes_weights_alone:
            refuse_custom(self.checkpoint, place)
        self.is_policy = self.checkpoint.network_spec["kind"] == "policy"
        self.folder = imports.run_folder(place)
        imports.import_modules(flags.imports)
        self._model = flags.model and self._import_model(flags.model)

    @property
    def name(self) -> str:
        """Tells the runs of a group apart, whose own folders are named by their seeds alone."""
        return "_".join(self.folder.relative_to(imports.group_folder(self.folder).parent).parts)

    def use(self, work: Callable[[Any], Result]) -> Result:
        """Calls `work` with the loaded policy or model; again with the config's network, if it needs the source."""
        load = functools.partial(Policy if self.is_policy else TrainedModel, self.checkpoint)
        if self._model:
            self._configure_own_code(is_needed=self._binds_own_code)
        try:
            return work(load(self._model))
        except NeedsModelError as error:
            try:
                model = self.bound("model")
            except UsageError as why:
                raise UsageError(f"{error} The run's config could not supply it: {why}") from why
            if model is None:
                raise
            return work(load(model))

    def environment(self) -> tuple[Any, dict[str, Any]]:
        """Returns what to play, with its arguments from the config. None stands for the checkpoint's own id."""
        stored = self.checkpoint.network_spec["environment"]
        if self._flags.env_name is None and stored is None:
            env = self.bound("eval_env")
            kwargs: dict[str, Any] = {}
            if env is None or is_same_env(env, self.bound("env_name")):
                env, kwargs = self.bound("env_name"), self.bound("env_kwargs") or {}
            with imports.named_by(self.folder / CONFIG_NAME):
                imports.import_env_module(env)
            return env, kwargs
        imports.import_env_module(self._flags.env_name)
        env_id = stored["id"] if self._flags.env_name is None else self._flags.env_name
        is_known = ":" in env_id or env_id in gymnasium.registry
        self._configure_own_code(is_needed=not _is_stock_env(env_id) and (self._binds_own_code or not is_known))
        return self._flags.env_name and _id_or_class(self._flags.env_name), {}

    @functools.cached_property
    def config(self) -> Config:
        names, bindings = getattr(self._flags, "config_file", []), getattr(self._flags, "config", [])
        own = self.folder / CONFIG_NAME
        registry.register_all()
        return read_config(names, bindings, own if not names and own.is_file() else None)

    def bound(self, parameter: str) -> Any:
        """Returns what the config gives `train`, `train_rl` or the trainer as this parameter, or None."""
        owners = ("train", "train_rl", self.checkpoint.settings["trainer"])
        graph = Graph(self.config)
        in_force = graph.in_force
        chosen = internals.references_in([b.value for key, b in in_force.items() if key[2] == "trainer_class"])
        inherited = [graph.key_for(each.config_key, parameter) for each in chosen]
        keys = [key for key in in_force if key[2] == parameter and internals.short_name(key[1]) in owners]
        keys = keys or [key for key in inherited if key in in_force]
        with in_plain_words(self.config):
            # The narrowest scope wins, and gin calls a @reference() when it is copied.
            return copy.deepcopy(in_force[max(keys, key=lambda key: len(key[0]))].value) if keys else None

    @functools.cached_property
    def _config_text(self) -> str:
        return files.read_text(path) if (path := self.folder / CONFIG_NAME).is_file() else ""

    @property
    def _binds_own_code(self) -> bool:
        """Whether the run set a parameter of the user's own, or a macro that their code may ask gin for."""
        registry.register_all()
        return bool(_MACRO.search(self._config_text)) or not all(
            any(known.startswith(("traxel.", "optax.")) for known in internals.matching_names(owner))
            for owner in _BOUND_CONFIGURABLE.findall(self._config_text)
        )

    def _configure_own_code(self, is_needed: bool) -> None:
        """The modules that the config imports may register the environment, or take bindings for it or a network.

        Where nothing hangs on them, the run plays without them, as it does in Python.
        """
        try:
            if _IMPORT.search(self._config_text) or _MACRO.search(self._config_text):
                _ = self.config
        except UsageError as error:
            if is_needed:
                raise UsageError(f"{error} Without its config, the run's own code may not act as it did.") from error

    def _import_model(self, name: str) -> Any:
        if is_stock(self.checkpoint.network_spec["network"]):
            raise UsageError("--model is for a network of your own, and this run's is a stock one. Leave it out.")
        module, _, attribute = name.partition(":") if ":" in name else name.rpartition(".")
        try:
            return operator.attrgetter(attribute)(imports.import_module(module))
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"Cannot find --model={name} ({summarize(error)}). Write my_module:MyNetwork, "
                "for a module that is installed or in the working directory."
            ) from error


def _is_stock_env(env_id: str) -> bool:
    entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", None)
    return backend_of(env_id).is_stock or str(entry_point).startswith(("gymnasium.", "traxel."))


def _id_or_class(name: str) -> Any:
    """'my_module:MyEnv' is the module's class or function, unless that is also the name of a registered id."""
    module, _, attribute = name.partition(":")
    if any(spec.name == attribute for spec in gymnasium.registry.values()):
        return name
    return getattr(sys.modules.get(module), attribute, name)
