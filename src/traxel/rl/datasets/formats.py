"""Tells which kind of dataset a setting holds, whether its masks are used, and where a policy from it is scored."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete, MultiDiscrete

from traxel.errors import UsageError
from traxel.rl.datasets.arrays import ArrayDataset
from traxel.rl.datasets.dataset import Dataset
from traxel.rl.datasets.dqn_replay import DQNReplayDataset, find_shards
from traxel.rl.datasets.env_specs import NamedEnv
from traxel.rl.datasets.logged_steps import LoggedSteps
from traxel.rl.datasets.minari_files import METADATA, MinariDataset
from traxel.rl.envs.host import atari
from traxel.rl.masks import masked_space, unmasked_space, without_key
from traxel.settings import checks
from traxel.settings.describe import describe

logger = logging.getLogger(__name__)


class NoDatasetError(UsageError):
    """The path holds no dataset of any kind."""


def check_dataset(name: str, value: Any) -> Path | LoggedSteps:
    """Returns a path as it is, and a checked copy of arrays. Either's `str` is a line that a run can record."""
    if isinstance(value, LoggedSteps):
        return value
    if isinstance(value, str | os.PathLike):
        return checks.local_path(name, value)
    if isinstance(value, Mapping):
        return LoggedSteps.of_arrays(name, value)
    if isinstance(value, list | tuple):
        return LoggedSteps.of_episodes(name, value)
    raise UsageError(
        f"{name} must be a path, a dict of arrays or a list of episodes, but is of the type {type(value).__name__}."
    )


def open_dataset(source: Any) -> Dataset:
    """Takes what `check_dataset` takes or returns.

    A path is a file of arrays, a dataset's folder, or the id of one that Minari has downloaded. It downloads nothing.
    """
    path = check_dataset("dataset", source)
    if isinstance(path, LoggedSteps):
        return ArrayDataset(path)
    downloads = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    try:
        if path.is_file():
            return ArrayDataset(LoggedSteps.of_file(path))
        for folder in (path, path / "data", path / "replay_logs", downloads / path / "data"):
            if (folder / METADATA).is_file():
                return MinariDataset(folder)
            if find_shards(folder):
                return DQNReplayDataset(folder)
        reason = f"it holds neither Minari's {METADATA} nor DQN Replay shards" if path.exists() else "it does not exist"
    except OSError as error:
        reason = str(error.strerror)
    raise NoDatasetError(
        f"There is no dataset at {path}: {reason}. Name a .npz or HDF5 file, or a folder that `traxel record` or "
        "`minari download` has made."
    )


def use_masks(dataset: Dataset, action_masks: bool) -> None:
    """Has the dataset give its masks beside its observations, if the run's setting asks for that."""
    if action_masks:
        if not dataset.has_masks():
            raise UsageError(
                f"action_masks is on, but {dataset.name} has no 'action_mask' in its infos or "
                "observations, nor an array 'action_masks'. Record it with its masks, or leave action_masks out."
            )
        seen = without_key(unmasked_space(dataset.observation_space))
        dataset.observation_space = masked_space(seen, dataset.action_space)
    elif dataset.has_masks() and isinstance(dataset.action_space, Discrete | MultiDiscrete):
        logger.warning("%s has action masks. To obey them, set action_masks=True.", dataset.name)


def own_env(dataset: Dataset, named: Any, kwargs: dict[str, Any], saved: Mapping[str, Any]) -> NamedEnv | None:
    """Returns the dataset's environment, if that is where a run on it is scored.

    Args:
      dataset: What the run trains on.
      named: The environment that the user gave, if any. It wins, unless it is just the game of a dataset of raw frames.
      kwargs: The user's arguments, which add to the dataset's.
      saved: The settings of the run that is resumed, if any.
    """
    if named is not None and not (isinstance(named, str) and atari.is_atari(named)):
        return None
    env, recorded_in = (
        each and NamedEnv(each.id, each.kwargs | kwargs) for each in map(dataset.environment, (True, False))
    )
    if named is not None:
        return env if env and env.id == named and not env.kwargs.get("preprocessing", True) else None
    # A run that was scored there so far must keep to it, or its curve would change its meaning.
    scored_in = [saved.get("env_name"), saved.get("env_kwargs") or {}]
    return recorded_in if recorded_in and describe(list(recorded_in)) == scored_in else env
