"""Reads Minari datasets, with Minari's own library."""

import contextlib
import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from traxel import imports
from traxel.errors import TraxelError, UsageError, import_extra, summarize
from traxel.rl import masks
from traxel.rl.datasets.dataset import FolderDataset, checked_rewards, checked_values, misfit, n_rows_of
from traxel.rl.datasets.env_specs import NamedEnv, env_of, is_safe_to_make
from traxel.rl.datasets.logged_masks import checked_masks, find_masks
from traxel.rl.datasets.stored_keys import renamed
from traxel.rl.replay.transitions import START, Transitions
from traxel.rl.spaces import Space, check_same_spaces, check_spaces

METADATA = "metadata.json"
NOTES = "traxel"
"""The entry of the metadata in which Traxel keeps what Minari has no place for."""

_FIELDS_OF_OLD_SPECS = ("apply_api_compatibility", "autoreset")


class MinariDataset(FolderDataset):
    """`path` is the folder that holds `metadata.json`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        minari = import_minari()
        with _blaming(path / METADATA), imports.named_by(Path(self.name)):
            self._metadata = json.loads((path / METADATA).read_bytes())
            self._refuse_foreign_code()
            self._data = minari.MinariDataset(path)
            self.shard_sizes = [self._data.total_steps + self._data.total_episodes]
            self._keys = self._metadata.get(NOTES, {}).get("keys", {})
            self.observation_space = renamed(self._data.observation_space, self._keys)
            self.action_space = renamed(self._data.action_space, self._keys)
        if not self._data.total_steps:
            raise misfit(path / METADATA, "total_steps", "is 0, so the dataset is empty")
        check_spaces(self.observation_space, self.action_space)

    def environment(self, for_evaluation: bool = True) -> NamedEnv | None:
        with _blaming(self.path / METADATA):
            spec = (for_evaluation and self._spec("eval_env_spec")) or self._spec("env_spec")
            return env_of(spec, masks.unmasked_space(self.observation_space))

    def adopt_spaces(self, observation_space: Space, action_space: Space) -> None:
        environment = types.SimpleNamespace(observation_space=observation_space, action_space=action_space)
        check_same_spaces(environment, self, f"The dataset of {self.path / METADATA}", "the environment")
        self.observation_space, self.action_space = observation_space, action_space

    def has_masks(self) -> bool:
        with _blaming(self._file_of(0), "episode 0"):
            first = self._data[0]
        return find_masks(first.infos, first.observations) is not None

    def _file_of(self, episode: int) -> Path:
        hdf5 = self.path / "main_data.hdf5"
        return hdf5 if hdf5.exists() else self.path / str(episode)

    def _files(self) -> list[Path]:
        return [*self.path.glob("main_data.hdf5"), *sorted(self.path.glob("[0-9]*/part-*"))]

    def _spec(self, name: str) -> EnvSpec | None:
        if self._metadata.get(name) is None:
            return None
        fields = {key: x for key, x in json.loads(self._metadata[name]).items() if key not in _FIELDS_OF_OLD_SPECS}
        return EnvSpec.from_json(json.dumps(fields))

    def _refuse_foreign_code(self) -> None:
        """Minari finds a space that is not stored by making the environment, with whatever code the spec names."""
        is_complete = {"observation_space", "action_space"} <= self._metadata.keys()
        if not is_complete and (spec := self._spec("env_spec")) and not is_safe_to_make(spec):
            raise UsageError(
                f"{self.path / METADATA} does not store its spaces, and finding them would run code that it names "
                f"({spec.id}: {spec.entry_point}, or a wrapper). If you trust that, register the environment first; "
                "or add observation_space and action_space, as minari.serialization.serialize_space gives them."
            )

    def read(self, shard: int) -> Iterator[Transitions]:
        episodes, n_rows = self._data.iterate_episodes(), 0
        for index in range(self._data.total_episodes):
            file = self._file_of(index)
            with _blaming(file, f"episode {index}"):
                episode = next(episodes)
            transitions = self._as_transitions(episode, file, f"episode {index}'s")
            n_rows += transitions.n_rows
            yield transitions
        if n_rows != self.shard_sizes[0]:
            found = n_rows - self._data.total_episodes
            raise misfit(self.path / METADATA, "total_steps", f"is {self._data.total_steps}, but the data has {found}")

    def _as_transitions(self, episode: Any, file: Path, owner: str) -> Transitions:
        n = len(episode.rewards)
        for field in ("observations", "actions", "terminations", "truncations"):
            wanted, found = n + (field == "observations"), n_rows_of(getattr(episode, field))
            if found != {wanted}:
                raise misfit(file, f"{owner} {field}", f"have {min(found)} rows, and its {n} rewards need {wanted}")
        seen, taken = renamed((episode.observations, episode.actions), self._keys)
        samples = checked_values(file, f"{owner} actions", self.action_space, taken, is_action=True)
        steps = (
            samples,
            checked_rewards(file, f"{owner} rewards", episode.rewards),
            np.asarray(episode.terminations, bool).reshape(n),
            np.asarray(episode.truncations, bool).reshape(n),
            np.ones(n, np.int32),
        )
        observations = checked_values(file, f"{owner} observations", masks.unmasked_space(self.observation_space), seen)
        if masks.is_masked(self.observation_space):
            logged = checked_masks(file, owner, self.action_space, find_masks(episode.infos, seen), samples)
            is_last = np.arange(n + 1) == n
            observations = masks.at_episode_end(
                self.action_space, masks.join(observations, logged), is_last & steps[2][-1:].any(), is_last
            )
        return Transitions(observations, *(np.insert(column, 0, START, axis=0) for column in steps))


def import_minari() -> Any:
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
