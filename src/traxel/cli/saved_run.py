"""The run that a command is pointed at, with the user's own code where that is needed."""

import argparse
import copy
import functools
import logging
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from traxel.cli import registry
from traxel.cli.gin_config import files, internals
from traxel.cli.gin_config.bindings import Config
from traxel.cli.gin_config.errors import in_plain_words
from traxel.cli.gin_config.reading import read_config
from traxel.cli.gin_config.writing import CONFIG_NAME
from traxel.errors import UsageError, summarize
from traxel.rl.policy import Policy
from traxel.settings.checks import path_or_url
from traxel.supervised.loading import TrainedModel
from traxel.trainer.blueprints import NeedsModelError, is_stock
from traxel.trainer.checkpoints import layout
from traxel.trainer.checkpoints.finding import find_weights

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class SavedRun:
    """Reads the run's gin config, and so imports the user's modules, only for what a checkpoint cannot hold.

    Attributes:
      folder: The run's own folder, even if the command named a checkpoint or snapshot in it.
    """

    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self.record = find_weights(flags.run, flags.step)
        self.is_policy = self.record["blueprint"]["kind"] == "policy"
        self.folder = _run_folder(path_or_url("RUN", flags.run))

    def use(self, work: Callable[[Any], Result]) -> Result:
        """Calls `work` with the loaded policy or model; again with the config's network, if it needs the source."""
        load = functools.partial(Policy if self.is_policy else TrainedModel, self.record)
        if self._flags.model and is_stock(self.record["blueprint"]["network"]):
            raise UsageError("--model is for a network of your own, and this run's is a stock one. Leave it out.")
        if self._flags.model:
            self.configure_own_code()
        try:
            return work(load(_import_model(self._flags.model) if self._flags.model else None))
        except NeedsModelError as error:
            try:
                model = self.bound("model")
            except UsageError as why:
                raise UsageError(f"{error} The run's config could not supply it: {why}") from why
            if model is None:
                raise
            return work(load(model))

    @functools.cached_property
    def config(self) -> Config:
        names, bindings = getattr(self._flags, "config_file", []), getattr(self._flags, "config", [])
        own = self.folder / CONFIG_NAME
        registry.register_all()
        return read_config(names, bindings, own if not names and own.is_file() else None)

    def configure_own_code(self) -> None:
        """The modules that the config imports may register the environment, or take bindings for it or a network."""
        path = self.folder / CONFIG_NAME
        try:
            if path.is_file() and re.search(r"^\s*(import|from) ", files.read_text(path), re.MULTILINE):
                _ = self.config
        except UsageError as error:
            logger.warning("%s Going on without the run's config.", error)

    def bound(self, parameter: str) -> Any:
        """Returns what the config gives `train`, `train_rl` or the trainer as this parameter, or None."""
        owners = ("train", "train_rl", self.record["settings"]["trainer"])
        in_force = self.config.in_force()
        keys = [key for key in in_force if key[2] == parameter and internals.short_name(key[1]) in owners]
        with in_plain_words(self.config):
            # The narrowest scope wins, and gin calls a @reference() when it is copied.
            return copy.deepcopy(in_force[max(keys, key=lambda key: len(key[0]))].value) if keys else None


def _run_folder(path: Path) -> Path:
    folder = path.resolve().parent if path.is_file() else path.resolve()
    if not (folder / CONFIG_NAME).exists():
        for inner in (folder, folder.parent):
            if inner.name in (layout.KEPT, layout.SNAPSHOTS):
                return inner.parent
    return folder


def _import_model(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot find --model={name} ({summarize(error)}). Write my_module:MyNetwork, "
            "for a module that is installed or in the working directory."
        ) from error
