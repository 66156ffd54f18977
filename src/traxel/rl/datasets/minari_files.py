"""Minari datasets, read and written by Minari's own library."""

import contextlib
import dataclasses
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from traxel.errors import TraxelError, UsageError, import_extra, summarize
from traxel.output_files import check_replaceable, replacing
from traxel.rl.datasets.contract import Dataset, checked_rewards, checked_values, misfit, n_rows_of
from traxel.rl.envs import atari
from traxel.rl.replay.cells import START, Cells, take
from traxel.rl.spaces import Space, check_same_spaces, check_spaces, map_space
from traxel.settings.describe import is_plain

METADATA = "metadata.json"
_AUTHOR = "Traxel"
_ENTRIES = (f"data/{METADATA}", "data/main_data.hdf5")


class MinariDataset(Dataset):
    """`path` is the folder that holds `metadata.json`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        minari = _import_minari()
        with _blaming(path / METADATA):
            self._data = minari.MinariDataset(path)
            self.shard_sizes = [self._data.total_steps + self._data.total_episodes]
            self.environment = _environment_of(self._data.env_spec)
        self.observation_space, self.action_space = self._data.observation_space, self._data.action_space
        if not self._data.total_steps:
            raise misfit(path / METADATA, "total_steps", "is 0, so the dataset is empty")
        check_spaces(self.observation_space, self.action_space)

    def adopt_spaces(self, observation_space: Space, action_space: Space) -> None:
        environment = types.SimpleNamespace(observation_space=observation_space, action_space=action_space)
        check_same_spaces(environment, self, f"The dataset of {self.path / METADATA}", "the environment")
        self.observation_space = observation_space

    def read(self, shard: int) -> Iterator[Cells]:
        hdf5, n_cells = self.path / "main_data.hdf5", 0
        episodes = self._data.iterate_episodes()
        for index in range(self._data.total_episodes):
            file = hdf5 if hdf5.exists() else self.path / str(index)
            with _blaming(file, f"episode {index}"):
                episode = next(episodes)
            cells = self._as_cells(episode, file, f"episode {index}'s")
            n_cells += len(cells.back)
            yield cells
        if n_cells != self.shard_sizes[0]:
            found = n_cells - self._data.total_episodes
            raise misfit(self.path / METADATA, "total_steps", f"is {self._data.total_steps}, but the data has {found}")

    def _as_cells(self, episode: Any, file: Path, owner: str) -> Cells:
        n = len(episode.rewards)
        for field in ("observations", "actions", "terminations", "truncations"):
            wanted, found = n + (field == "observations"), n_rows_of(getattr(episode, field))
            if found != {wanted}:
                raise misfit(file, f"{owner} {field}", f"have {min(found)} rows, and its {n} rewards need {wanted}")
        steps = (
            checked_values(file, f"{owner} actions", self.action_space, episode.actions, is_action=True),
            checked_rewards(file, f"{owner} rewards", episode.rewards),
            np.asarray(episode.terminations, bool).reshape(n),
            np.asarray(episode.truncations, bool).reshape(n),
            np.ones(n, np.int32),
        )
        observations = checked_values(file, f"{owner} observations", self.observation_space, episode.observations)
        return Cells(observations, *(np.insert(column, 0, START, axis=0) for column in steps))


def check_destination(path: Path) -> None:
    """Refuses a folder that holds anything but a dataset that Traxel wrote."""
    _import_minari()
    check_replaceable(path, _ENTRIES)
    metadata = path / "data" / METADATA
    if metadata.exists() and f'["{_AUTHOR}"]' not in metadata.read_text(errors="replace"):
        raise UsageError(f"{path} holds data that Traxel did not write. Give the name of a new folder.")


def write_minari(
    path: Path, episodes: Iterable[Cells], spaces: tuple[Space, Space], environment: Mapping[str, Any] | None
) -> tuple[int, int]:
    """Takes episodes whose actions are in the space. Returns how many episodes and steps there were."""
    minari = _import_minari()

    def as_buffer(cells: Cells) -> Any:
        steps = take(cells, slice(1, None))
        steps.truncated[-1] |= not steps.terminated[-1]
        observations, actions = (
            map_space(lambda leaf, x: x.astype(leaf.dtype), *pair)
            for pair in zip(spaces, (cells[0], steps[1]), strict=True)
        )
        flags = {"terminations": steps.terminated, "truncations": steps.truncated}
        return minari.data_collector.EpisodeBuffer(
            observations=observations, actions=actions, rewards=steps.reward, **flags
        )

    check_destination(path)
    with replacing(path, _ENTRIES) as scratch:
        scratch.mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            scratch / "data", *spaces, _spec_of(environment), jpeg_encoding=False
        )
        storage.update_episodes(map(as_buffer, episodes))
        name = re.sub(r"[^-\w]", "_", path.name)
        name += "" if re.search(r"-v\d+$", name) else "-v0"
        storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, "author": {_AUTHOR}})
        return storage.total_episodes, storage.total_steps


def _import_minari() -> Any:
    import_extra("h5py", "offline", "A Minari dataset")
    return import_extra("minari", "offline", "A Minari dataset")


@contextlib.contextmanager
def _blaming(file: Path, field: str = "it") -> Iterator[None]:
    try:
        yield
    except TraxelError:
        raise
    except Exception as error:
        raise misfit(file, field, f"cannot be read ({summarize(error)})") from error


def _environment_of(spec: Any) -> tuple[str, dict[str, Any]] | None:
    """Only a registered id will do: the entry point that the file names is never imported."""
    if spec is not None and atari.is_atari(spec.id):
        atari.register_games()
    if spec is None or spec.additional_wrappers or spec.id not in gymnasium.registry:
        return None
    usual = gymnasium.spec(spec.id)
    kwargs = {key: x for key, x in spec.kwargs.items() if key != "render_mode" and (key, x) not in usual.kwargs.items()}
    if spec.max_episode_steps != usual.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    return (spec.id, kwargs) if is_plain(kwargs) else None


def _spec_of(environment: Mapping[str, Any] | None) -> Any:
    usual = environment and gymnasium.registry.get(environment["id"].rpartition(":")[2])
    if not environment or not usual or environment["id"].startswith("gymnax:") or callable(usual.entry_point):
        return None
    kwargs = dict(environment["kwargs"])
    limit = kwargs.pop("max_episode_steps", usual.max_episode_steps)
    return dataclasses.replace(usual, kwargs=usual.kwargs | kwargs, max_episode_steps=limit)
