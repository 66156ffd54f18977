"""Tells which kind of dataset a path holds."""

import os
from pathlib import Path

from traxel.errors import UsageError
from traxel.rl.datasets.contract import Dataset
from traxel.rl.datasets.dqn_replay import DQNReplayDataset, find_shards
from traxel.rl.datasets.minari_files import METADATA, MinariDataset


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
