"""Tells which kind of dataset a path holds, whether its masks are used, and where a policy from it is scored."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete, MultiDiscrete

from traxel.errors import UsageError
from traxel.rl.datasets.dataset import Dataset
from traxel.rl.datasets.dqn_replay import DQNReplayDataset, find_shards
from traxel.rl.datasets.env_specs import NamedEnv
from traxel.rl.datasets.minari_files import METADATA, MinariDataset
from traxel.rl.envs.host import atari
from traxel.rl.masks import masked_space, unmasked_space, without_key
from traxel.settings.describe import describe

logger = logging.getLogger(__name__)


class NoDatasetError(UsageError):
    """The path holds no dataset of any kind."""


def open_dataset(path: Path) -> Dataset:
    """Takes a dataset's folder, or the id of one that Minari has downloaded. It downloads nothing itself."""
    downloads = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    try:
        for folder in (path, path / "data", path / "replay_logs", downloads / path / "data"):
            if (folder / METADATA).is_file():
                return MinariDataset(folder)
            if find_shards(folder):
                return DQNReplayDataset(folder)
        reason = f"it holds neither Minari's {METADATA} nor DQN Replay shards" if path.exists() else "it does not exist"
    except OSError as error:
        reason = str(error.strerror)
    raise NoDatasetError(f"There is no dataset at {path}: {reason}. `traxel record` and `minari download` make one.")


def use_masks(dataset: Dataset, action_masks: bool) -> None:
    """Has the dataset give its masks beside its observations, if the run's setting asks for that."""
    if action_masks:
        if not dataset.has_masks():
            raise UsageError(
                f"action_masks is on, but the dataset {dataset.folder} has no 'action_mask' in its infos or "
                "observations. Record it with its masks, or leave action_masks out."
            )
        seen = without_key(unmasked_space(dataset.observation_space))
        dataset.observation_space = masked_space(seen, dataset.action_space)
    elif isinstance(dataset.action_space, Discrete | MultiDiscrete) and dataset.has_masks():
        logger.warning("The dataset %s has action masks. To obey them, set action_masks=True.", dataset.folder)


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
