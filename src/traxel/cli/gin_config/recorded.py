"""The bindings that a run was trained with, some of which it keeps when a config resumes it."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path

from traxel.cli.gin_config.bindings import Config
from traxel.trainer.checkpoints.reading import saved_checkpoint


def recorded_bindings(config: Config, folders: Iterable[Path]) -> Mapping[str, str] | None:
    """Reads the first of these folders to hold a run, or else the config's `resume_from`. A new run has None."""
    # gin looks up a macro when it is copied.
    branches = [copy.deepcopy(value) for key, value in config.values().items() if key[2] == "resume_from"]
    checkpoint = saved_checkpoint(*folders, *branches)
    return checkpoint.bindings if checkpoint else None
