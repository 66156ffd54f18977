"""The base of the trainers that learn from a replay, online or from a dataset."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from traxel import imports
from traxel.errors import RunError, UsageError
from traxel.rl.batches import blank_observations
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.datasets.dataset import Dataset
from traxel.rl.datasets.formats import open_dataset, own_env
from traxel.rl.datasets.prefill import Prefill
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.experience.experience import Experience, Pace
from traxel.rl.experience.replayed import ReplayedExperience
from traxel.rl.experience.stored import ShardSchedule, StoredExperience
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.room import bytes_held, check_batch_fits
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import Transitions
from traxel.rl.running.source import ReplaySource, RLSource
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.rl.types import ReplayAlgorithm
from traxel.settings.checks import PathLike
from traxel.settings.describe import describe
from traxel.settings.flat import flat_values
from traxel.trainer.checkpoints.reading import saved_settings
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)

COLLECTS_NOTHING = "A run on a dataset collects nothing"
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
_ONLY_FOR_SHARDS = ("n_resident_shards", "redraw_every_n")
_SIZES_OF_A_ROUND = "n_interactions_per_epoch, or DQN's n_interactions_per_round"


class ReplayTrainer(PolicyBasedTrainer):
    """A subclass gives `solve`, which calls `_make_replay`. With a dataset, the environment is only for evaluation."""

    def __init__(
        self, train_env: Any, eval_env: Any, output_dir: PathLike | None, shared: RLSettings, replay: ReplaySettings
    ) -> None:
        self._replay_settings = replay
        self._saved_settings = saved_settings(output_dir, shared.run.resume_from) or {}
        self._prefill = Prefill(replay.prefill_dataset) if replay.prefill_dataset else None
        self._dataset: Dataset | None = open_dataset(replay.dataset) if replay.dataset else None
        if self._dataset:
            self._dataset_fingerprint = self._dataset.fingerprint()
            given = flat_values(shared.envs, shared.collection)
            usual = flat_values(EnvSettings(), CollectionSettings())
            self._refuse_idle(given, {name: usual[name] for name in _ONLY_FOR_COLLECTING}, COLLECTS_NOTHING)
        elif train_env is None:
            raise UsageError(f"{type(self).__name__} needs an environment to collect in, or a dataset. Give one.")
        if not (self._dataset and self._dataset.is_sharded):
            self._refuse_idle(
                flat_values(replay), dict.fromkeys(_ONLY_FOR_SHARDS), "This run has no DQN Replay dataset"
            )
        n_shards = len(self._dataset.shard_sizes) if self._dataset else 1
        n_resident = replay.n_resident_shards or _DEFAULT_N_RESIDENT_SHARDS
        self._shard_schedule = ShardSchedule(n_shards, n_resident, replay.redraw_every_n or _DEFAULT_REDRAW_EVERY_N)
        self._is_env_the_datasets = train_env is None and eval_env is None
        kwargs = shared.envs.env_kwargs or {}
        if (
            self._dataset
            and eval_env is None
            and (env := own_env(self._dataset, train_env, kwargs, self._saved_settings))
        ):
            envs = dataclasses.replace(shared.envs, env_kwargs=env.kwargs or None)
            train_env, shared = env.id, dataclasses.replace(shared, envs=envs)
        self._spaces_from = (
            (eval_env, shared.envs.for_evaluation(eval_env)) if train_env is None else (train_env, shared.envs)
        )
        super().__init__(train_env, eval_env, output_dir, shared)

    def _refuse_idle(self, given: Mapping[str, Any], defaults: Mapping[str, Any], reason: str) -> None:
        """Refuses settings that can have no effect. A run of this kind that was begun with them may go on."""
        saved = self._saved_settings
        begun_with = saved if bool(saved.get("dataset")) == bool(self._dataset) else {}
        if idle := [
            f"{name}={default}"
            for name, default in defaults.items()
            if describe(given[name]) not in (default, begun_with.get(name, default))
        ]:
            raise UsageError(f"{reason}, so a setting would be ignored. Set {' and '.join(idle)}, or leave that out.")

    def _pose_problem(self, train_env: Any) -> tuple[CompiledEnv | EnvGroup | None, Problem]:
        dataset, shared = self._dataset, self._shared
        if dataset is None:
            return super()._pose_problem(train_env)
        source, settings = self._spaces_from
        if source is not None and (shared.evaluation.n_eval_episodes or not self._is_env_the_datasets):
            with imports.named_by(dataset.folder) if self._is_env_the_datasets else contextlib.nullcontext():
                env = open_env(source, dataclasses.replace(settings, n_envs=None, n_workers=0), default_n_envs=1)
            if isinstance(env, EnvGroup):
                env.close()
            dataset.adopt_spaces(env.observation_space, env.action_space)
        n_envs, n_interactions = shared.envs.n_envs or self.default_n_envs, shared.collection.n_interactions_per_epoch
        return None, Problem(dataset.observation_space, dataset.action_space, self._body, n_envs, n_interactions)

    def _make_replay(
        self, network: PolicyNetwork, pace: Pace, default_capacity: int, is_prioritized: bool = False
    ) -> ReplayStore:
        capacity, fix = (
            self._capacity_for_dataset(self._dataset, pace)
            if self._dataset
            else self._capacity_for_collecting(network, pace, default_capacity)
        )
        store = ReplayStore(
            network,
            self.devices,
            capacity=capacity,
            location=self._replay_settings.replay_location,
            n_envs=self._problem.n_envs,
            is_prioritized=is_prioritized,
            fix=fix,
        )
        place = "in the host's memory" if store.is_on_host else "on the device"
        logger.info("Replay: %s observations, %.2f GB, %s.", f"{capacity:,}", store.n_bytes / 1e9, place)
        return store

    def _capacity_for_dataset(self, dataset: Dataset, pace: Pace) -> tuple[int, str]:
        """Also returns what would make it smaller."""
        if pace.n_trajectories:
            raise UsageError("n_trajectories_per_epoch is for a run that collects. With a dataset, set it to None.")
        given, sizes = self._replay_settings.replay_capacity, sorted(dataset.shard_sizes)
        capacity = sum(sizes[-self._shard_schedule.n_resident :])
        if capacity > (given or capacity):
            raise UsageError(
                f"replay_capacity is {given:,}, and the dataset needs {capacity:,} at a time. Set it to None."
            )
        return (
            capacity,
            "Lower n_resident_shards." if self._shard_schedule.n_resident > 1 else "Give a smaller dataset.",
        )

    def _capacity_for_collecting(self, network: PolicyNetwork, pace: Pace, default: int) -> tuple[int, str]:
        """Also returns what would make it smaller."""
        least = 4 * pace.round_size + network.history.length * self._problem.n_envs
        if given := self._replay_settings.replay_capacity:
            if given < least:
                raise UsageError(
                    f"replay_capacity ({given}) must hold a few rounds of {pace.round_size:,} steps. "
                    f"Raise it to {least} or more."
                )
            return given, "Lower replay_capacity."
        if least > default:
            needs = [(least, f"It must hold a few rounds of {pace.round_size:,} steps: lower {_SIZES_OF_A_ROUND}.")]
        else:
            needs = [(default, "Set a lower replay_capacity.")]
        if self._saved_settings and not self._saved_settings.get("dataset"):
            needs.append((self._saved_settings.get("replay_capacity") or 0, "Set a lower replay_capacity."))
        elif self._prefill and (size := sum(self._prefill.dataset.shard_sizes)) > needs[0][0]:
            needs.append((size + needs[0][0], "To keep only the end of prefill_dataset, set replay_capacity."))
        return max(needs)

    def _replay_values(self, store: ReplayStore) -> dict[str, Any]:
        return flat_values(self._replay_settings) | {"replay_capacity": store.ring.capacity}

    def _make_experience(self, solution: Solution) -> Experience:
        algorithm, store = solution.algorithm, solution.replay
        assert isinstance(algorithm, ReplayAlgorithm)
        assert store is not None
        if self._dataset:
            read_shard = functools.partial(self._read_shard, self._dataset)
            return StoredExperience(algorithm, store, read_shard, self._shard_schedule, self.devices, solution.pace)
        assert self._collector is not None
        prefill = functools.partial(self._read_prefill, self._prefill, store.ring.capacity) if self._prefill else None
        keeps_play = self._dump is not None
        return ReplayedExperience(algorithm, store, self._collector, self.devices, solution.pace, prefill, keeps_play)

    def _check_shapes(self, shapes: Learner) -> None:
        super()._check_shapes(shapes)
        network, history = self._solution.network, self._solution.network.history
        example_bytes = bytes_held(
            lambda *arguments: network.apply(*arguments).parameters,
            shapes,
            lambda n: history.look(history.initial_carry(n), blank_observations(network.observation_space, n))[0],
        )
        check_batch_fits("batch_size", self.settings["batch_size"], example_bytes, self.devices)

    def _make_source(self, experience: Experience) -> RLSource:
        fingerprints = {"dataset": self._dataset_fingerprint} if self._dataset else {}
        self._replay_source = ReplaySource(self._collector, experience, self._dump, fingerprints, self._prefill)
        return self._replay_source

    def _read_prefill(self, prefill: Prefill, capacity: int) -> Iterator[Transitions]:
        self._replay_source.prefill_fingerprint = prefill.dataset.fingerprint()
        return map(self._clipped, prefill.read(capacity, self._problem.observation_space, self._problem.action_space))

    def _read_shard(self, dataset: Dataset, shard: int) -> Iterator[Transitions]:
        if dataset.fingerprint() != self._dataset_fingerprint:
            raise RunError(
                f"The dataset {dataset.folder} has changed since this trainer opened it. Put it back; or start the run "
                "again, with allow_new_data=True."
            )
        return map(self._clipped, dataset.read(shard))

    def _clipped(self, transitions: Transitions) -> Transitions:
        return (
            transitions._replace(reward=transitions.reward.clip(-1, 1))
            if self._shared.collection.clip_rewards
            else transitions
        )
