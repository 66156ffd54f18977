"""The base of the trainers that learn from a replay, online or from a dataset."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from traxel.errors import UsageError
from traxel.rl.algorithms.contract import ReplayAlgorithm
from traxel.rl.collectors.contract import CollectionSettings
from traxel.rl.datasets.contract import Dataset
from traxel.rl.datasets.opening import open_dataset
from traxel.rl.envs.compiled import CompiledEnv
from traxel.rl.envs.group import EnvGroup
from traxel.rl.envs.opening import EnvSettings, open_env
from traxel.rl.experience.contract import Experience, Pace
from traxel.rl.experience.replayed import ReplayedExperience
from traxel.rl.experience.stored import ShardRota, StoredExperience
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.policy_based_trainer import PolicyBasedTrainer, RLSettings
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.cells import Cells
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.store import ReplayStore
from traxel.settings.checks import PathLike
from traxel.settings.flat import flat_values

logger = logging.getLogger(__name__)

_DEFAULT_N_RESIDENT_SHARDS = 2
_DEFAULT_REDRAW_EVERY_N = 250
_ONLY_FOR_COLLECTING = (
    "n_workers",
    "max_timestep",
    "end_on_life_loss",
    "trajectory_dump_dir",
    "async_mode",
    "max_resume_steps",
    "worker_timeout_seconds",
)


class ReplayTrainer(PolicyBasedTrainer):
    """A subclass gives `solve`, which calls `_make_replay`. With a dataset, the environment is only for evaluation."""

    def __init__(
        self, train_env: Any, eval_env: Any, output_dir: PathLike | None, shared: RLSettings, replay: ReplaySettings
    ) -> None:
        self._replay_settings = replay
        self._dataset: Dataset | None = open_dataset(replay.dataset) if replay.dataset else None
        if not replay.dataset and train_env is None:
            raise UsageError(f"{type(self).__name__} needs an environment to collect in, or a dataset. Give one.")
        n_shards = len(self._dataset.shard_sizes) if self._dataset else 1
        if n_shards == 1 and (replay.n_resident_shards or replay.redraw_every_n):
            logger.warning("n_resident_shards and redraw_every_n have no effect without a dataset of several shards.")
        n_resident = replay.n_resident_shards or _DEFAULT_N_RESIDENT_SHARDS
        self._rota = ShardRota(n_shards, n_resident, replay.redraw_every_n or _DEFAULT_REDRAW_EVERY_N)
        if train_env is None and eval_env is None and self._dataset and self._dataset.environment:
            train_env, kwargs = self._dataset.environment
            envs = dataclasses.replace(shared.envs, env_kwargs=kwargs | (shared.envs.env_kwargs or {}) or None)
            shared = dataclasses.replace(shared, envs=envs)
        self._spaces_from = (
            (eval_env, shared.envs.for_evaluation(eval_env)) if train_env is None else (train_env, shared.envs)
        )
        super().__init__(train_env, eval_env, output_dir, shared)

    def _pose_problem(self, train_env: Any) -> tuple[CompiledEnv | EnvGroup | None, Problem]:
        dataset, shared = self._dataset, self._shared
        if dataset is None:
            return super()._pose_problem(train_env)
        given = flat_values(shared.envs, shared.collection)
        usual = flat_values(EnvSettings(), CollectionSettings())
        if idle := [name for name in _ONLY_FOR_COLLECTING if given[name] != usual[name]]:
            logger.warning("A run on a dataset collects nothing, so these have no effect: %s.", ", ".join(idle))
        source, settings = self._spaces_from
        if source is not None:
            env = open_env(source, dataclasses.replace(settings, n_envs=None, n_workers=0), default_n_envs=1)
            if isinstance(env, EnvGroup):
                env.close()
            dataset.adopt_spaces(env.observation_space, env.action_space)
        n_envs, n_interactions = shared.envs.n_envs or self.default_n_envs, shared.collection.n_interactions_per_epoch
        return None, Problem(dataset.observation_space, dataset.action_space, self._body, n_envs, n_interactions)

    def _make_replay(
        self, network: PolicyNetwork, pace: Pace, default_capacity: int, is_prioritized: bool = False
    ) -> ReplayStore:
        settings, sizes = self._replay_settings, sorted(self._dataset.shard_sizes) if self._dataset else []
        if settings.dataset:
            if pace.n_trajectories:
                raise UsageError("n_trajectories_per_epoch is for a run that collects. With a dataset, set it to None.")
            capacity = sum(sizes[-self._rota.n_resident :])
            if capacity > (settings.replay_capacity or capacity):
                raise UsageError(
                    f"replay_capacity is {settings.replay_capacity:,}, and the dataset needs {capacity:,} at a time. "
                    "Set it to None."
                )
        else:
            least = 4 * pace.round_size + network.history.length * self._problem.n_envs
            capacity = settings.replay_capacity or max(default_capacity, least)
            if capacity < least:
                raise UsageError(f"replay_capacity ({capacity}) must hold a few rounds. Raise it to {least} or more.")
        store = ReplayStore(
            network,
            self._devices,
            capacity=capacity,
            location=settings.replay_location,
            n_envs=self._problem.n_envs,
            is_prioritized=is_prioritized,
        )
        place = "in the host's memory" if store.is_on_host else "on the device"
        logger.info("Replay: %s observations, %.2f GB, %s.", f"{capacity:,}", store.n_bytes / 1e9, place)
        return store

    def _replay_values(self, store: ReplayStore) -> dict[str, Any]:
        return flat_values(self._replay_settings) | {"replay_capacity": store.ring.capacity}

    def _make_experience(self, solution: Solution) -> Experience:
        algorithm, store = solution.algorithm, solution.replay
        assert isinstance(algorithm, ReplayAlgorithm)
        assert store is not None
        if self._dataset:
            read_shard = functools.partial(self._read_shard, self._dataset)
            return StoredExperience(algorithm, store, read_shard, self._rota, self._devices, solution.pace)
        assert self._collector is not None
        path = self._replay_settings.prefill_dataset
        prefill = functools.partial(self._read_prefill, path, store.ring.capacity) if path else None
        keeps_play = self._dump is not None
        return ReplayedExperience(algorithm, store, self._collector, self._devices, solution.pace, prefill, keeps_play)

    def _read_shard(self, dataset: Dataset, shard: int) -> Iterator[Cells]:
        for cells in dataset.read(shard):
            yield cells._replace(reward=cells.reward.clip(-1, 1)) if self._shared.collection.clip_rewards else cells

    def _read_prefill(self, path: Path, capacity: int) -> Iterator[Cells]:
        """Skips the shards that later ones would push out of the replay."""
        dataset = open_dataset(path)
        dataset.adopt_spaces(self._problem.observation_space, self._problem.action_space)
        sizes = dataset.shard_sizes
        if capacity < sum(sizes):
            logger.warning(
                "The replay holds only the last %d of prefill_dataset's %d observations.", capacity, sum(sizes)
            )
        for shard in range(len(sizes)):
            if sum(sizes[shard + 1 :]) < capacity:
                yield from self._read_shard(dataset, shard)
