"""Writes Minari datasets, with Minari's own library."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from traxel._version import __version__
from traxel.errors import UsageError
from traxel.output_files import check_replaceable, replacing
from traxel.rl import masks
from traxel.rl.batches import to_space_type
from traxel.rl.datasets.env_specs import spec_of
from traxel.rl.datasets.minari_files import METADATA, NOTES, import_minari
from traxel.rl.datasets.stored_keys import renamed, stand_ins
from traxel.rl.replay.transitions import Transitions, take
from traxel.rl.spaces import Space, map_space

_AUTHOR = "Traxel"
_ENTRIES = (f"data/{METADATA}", "data/main_data.hdf5")


def check_destination(path: Path, *, overwrite: bool) -> None:
    """Refuses a folder that holds anything. `overwrite` lets a dataset pass that Traxel wrote."""
    import_minari()
    read_notes(path)
    check_replaceable(path, _ENTRIES, overwrite=overwrite)


def read_notes(path: Path) -> dict[str, Any] | None:
    """Returns what Traxel noted in the dataset that it wrote there, or None if there is no dataset."""
    if not (file := path / "data" / METADATA).exists():
        return None
    try:
        metadata = json.loads(file.read_bytes())
        if metadata["author"] == [_AUTHOR]:
            return dict(metadata.get(NOTES, {}))
    except (ValueError, TypeError, KeyError):
        pass
    raise UsageError(f"{path} holds data that Traxel did not write. Give the name of a new folder.")


def write_minari(
    path: Path,
    episodes: Iterable[Transitions],
    spaces: tuple[Space, Space],
    environment: Mapping[str, Any] | None,
    *,
    overwrite: bool,
    notes: Mapping[str, Any] | None = None,
) -> tuple[int, int]:
    """Takes episodes whose actions are in the space. Returns how many episodes and steps there were.

    Action masks go into the infos, where Minari's own collector puts them.
    """
    minari, observation_space, action_space = import_minari(), masks.unmasked_space(spaces[0]), spaces[1]
    names = stand_ins(observation_space, action_space)

    def as_buffer(transitions: Transitions) -> Any:
        steps = take(transitions, slice(1, None))
        steps.truncated[-1] |= not steps.terminated[-1]
        seen, mask = masks.split(spaces[0], transitions.observation)
        observations = map_space(lambda leaf, x: x.astype(leaf.dtype), observation_space, seen)
        return minari.data_collector.EpisodeBuffer(
            observations=renamed(observations, names),
            actions=renamed(to_space_type(action_space, steps.action), names),
            rewards=steps.reward,
            terminations=steps.terminated,
            truncations=steps.truncated,
            infos=None if mask is None else {masks.KEY: mask.astype(np.int8)},
        )

    check_destination(path, overwrite=overwrite)
    with replacing(path, _ENTRIES, overwrite=overwrite) as scratch:
        scratch.mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            scratch / "data",
            *renamed((observation_space, action_space), names),
            spec_of(environment),
            jpeg_encoding=False,
        )
        storage.update_episodes(map(as_buffer, episodes))
        name = re.sub(r"[^-\w]", "_", path.name)
        name += "" if re.search(r".-v\d+$", name) else "-v0"
        own = {"version": __version__, "keys": {name: key for key, name in names.items()}, **(notes or {})}
        storage.update_metadata(
            {"dataset_id": name, "minari_version": minari.__version__, "author": {_AUTHOR}, NOTES: own}
        )
        return storage.total_episodes, storage.total_steps
