"""Gives a trainer the replay buffer that its algorithm asks for, and fills that by collecting or from a dataset."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from traxel import imports
from traxel.errors import RunError, UsageError, summarize
from traxel.rl.batches import blank_observations
from traxel.rl.collectors.collector import CollectionSettings, Collector
from traxel.rl.datasets.dataset import Dataset
from traxel.rl.datasets.dump import Dump
from traxel.rl.datasets.formats import check_dataset, open_dataset, own_env, use_masks
from traxel.rl.datasets.prefill import Prefill
from traxel.rl.envs.goals import GoalReward
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.experience.experience import Experience, Pace
from traxel.rl.experience.replayed import ReplayedExperience
from traxel.rl.experience.stored import ShardSchedule, StoredExperience
from traxel.rl.masks import unmasked_space
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.replay import Replay
from traxel.rl.replay.room import bytes_held, check_batch_fits
from traxel.rl.replay.settings import ReplaySettings, ReplaySpec
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import Transitions
from traxel.rl.running.source import ReplaySource
from traxel.rl.spaces import Space
from traxel.rl.types import ReplayAlgorithm
from traxel.settings.describe import describe
from traxel.settings.flat import flat_values
from traxel.trainer.checkpoints.reading import saved_settings
from traxel.trainer.distributed.devices import Devices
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


class ReplaySetup:
    """What a trainer makes of its `ReplaySettings`. With a dataset, the environment is only for evaluation.

    Args:
      settings, envs, collection: As they were given.
      places: Where the run that is resumed may be.

    Attributes:
      dataset: What the run trains on, if it collects nothing.
      goal_reward: The environment's reward for any goal, once a store with hindsight is made.
    """

    goal_reward: GoalReward | None = None

    def __init__(
        self, settings: ReplaySettings, envs: EnvSettings, collection: CollectionSettings, places: Sequence[Path | None]
    ) -> None:
        self._settings, self._places, self._clips_rewards = settings, places, collection.clip_rewards
        given = {"dataset": settings.dataset, "prefill_dataset": settings.prefill_dataset}
        sources = {name: check_dataset(name, value) for name, value in given.items() if value is not None}
        self._source_names = {name: str(source) for name, source in sources.items()}
        self._prefill = Prefill(sources["prefill_dataset"]) if "prefill_dataset" in sources else None
        self.dataset: Dataset | None = open_dataset(sources["dataset"]) if "dataset" in sources else None
        if self.dataset:
            self._dataset_fingerprint = self.dataset.fingerprint()
            use_masks(self.dataset, envs.action_masks)
            usual = flat_values(EnvSettings(), CollectionSettings())
            idle = {name: usual[name] for name in _ONLY_FOR_COLLECTING}
            self.refuse_idle(flat_values(envs, collection), idle, COLLECTS_NOTHING)
        if not (self.dataset and self.dataset.is_sharded):
            reason = "This run has no DQN Replay dataset"
            self.refuse_idle(flat_values(settings), dict.fromkeys(_ONLY_FOR_SHARDS), reason)
        n_shards = len(self.dataset.shard_sizes) if self.dataset else 1
        n_resident = settings.n_resident_shards or _DEFAULT_N_RESIDENT_SHARDS
        self._shard_schedule = ShardSchedule(n_shards, n_resident, settings.redraw_every_n or _DEFAULT_REDRAW_EVERY_N)

    @functools.cached_property
    def saved_settings(self) -> Mapping[str, Any]:
        """Those of the run that is resumed, if any."""
        return saved_settings(*self._places) or {}

    @property
    def is_replay_saved(self) -> bool:
        """Whether the run that is resumed has collected a buffer, which no dataset fills again."""
        return bool(self.saved_settings) and not self.saved_settings.get("dataset")

    @property
    def has_terminal_observations(self) -> bool:
        """As a `Dataset`'s, for any that is going to be read."""
        dataset = self._prefill.dataset if self._prefill and not self.is_replay_saved else self.dataset
        return dataset is None or dataset.has_terminal_observations

    def refuse_idle(self, given: Mapping[str, Any], defaults: Mapping[str, Any], reason: str) -> None:
        """Refuses settings that can have no effect. A run of this kind that was begun with them may go on."""
        changed = {name: default for name, default in defaults.items() if describe(given[name]) != default}
        saved = self.saved_settings if changed else {}
        begun_with = saved if bool(saved.get("dataset")) == bool(self.dataset) else {}
        if idle := [f"{n}={x}" for n, x in changed.items() if describe(given[n]) != begun_with.get(n, x)]:
            raise UsageError(f"{reason}, so a setting would be ignored. Set {' and '.join(idle)}, or leave that out.")

    def refuse_all(self, trainer_name: str) -> None:
        """For an algorithm that asks for no replay buffer."""
        reason = f"{trainer_name} has no ReplayAlgorithm"
        self.refuse_idle(flat_values(self._settings) | self._source_names, flat_values(ReplaySettings()), reason)

    def choose_env(self, train_env: Any, eval_env: Any, envs: EnvSettings) -> tuple[Any, EnvSettings]:
        """Returns the trainer's environment, which may be the one that the dataset names."""
        self._is_env_the_datasets = train_env is None and eval_env is None
        kwargs = envs.env_kwargs or {}
        if self.dataset and eval_env is None and (env := own_env(self.dataset, train_env, kwargs, self.saved_settings)):
            train_env, envs = env.id, dataclasses.replace(envs, env_kwargs=env.kwargs or None)
        self._spaces_from = (eval_env, envs.for_evaluation(eval_env)) if train_env is None else (train_env, envs)
        return train_env, envs

    def spaces_of_dataset(self, is_evaluated: bool) -> tuple[Space, Space]:
        """They are the environment's, if there is one."""
        dataset, (source, settings) = self.dataset, self._spaces_from
        assert dataset
        if source is not None and (is_evaluated or not self._is_env_the_datasets):
            with imports.named_by(Path(dataset.name)) if self._is_env_the_datasets else contextlib.nullcontext():
                env = open_env(source, dataclasses.replace(settings, n_envs=None, n_workers=0), default_n_envs=1)
            if isinstance(env, EnvGroup):
                env.close()
            dataset.adopt_spaces(env.observation_space, env.action_space)
        return dataset.observation_space, dataset.action_space

    def logged_rows(self, problem: Problem) -> Iterator[Transitions]:
        """Reads all of the dataset, or of `prefill_dataset`."""
        if self.dataset:
            for shard in range(len(self.dataset.shard_sizes)):
                yield from self._read_shard(self.dataset, shard)
        elif self._prefill:
            n_rows = sum(self._prefill.dataset.shard_sizes)
            yield from map(self._clipped, self._prefill.read(n_rows, problem.observation_space, problem.action_space))

    def make_store(
        self, problem: Problem, solution: Solution, devices: Devices, resources: contextlib.ExitStack
    ) -> ReplayStore:
        """`resources` closes the environment that hindsight asks for rewards."""
        spec, network, pace = solution.replay, solution.network, solution.pace
        assert spec
        if self.dataset:
            capacity, fix = self._capacity_for_dataset(self.dataset, pace)
            spec = dataclasses.replace(spec, min_replay_size=0)
        else:
            capacity, fix = self._capacity_for_collecting(network, pace, problem.n_envs, spec.default_capacity)
        if spec.min_replay_size > capacity:
            raise UsageError(
                f"min_replay_size ({spec.min_replay_size}) is more than replay_capacity ({capacity}), "
                "so learning would never start. Lower it."
            )
        if spec.hindsight:
            self.goal_reward = self._find_goal_reward(problem, resources)
        store = ReplayStore(
            network,
            devices,
            capacity=capacity,
            location=self._settings.replay_location,
            n_envs=problem.n_envs,
            spec=spec,
            hooks=_choose_hooks(self._settings.replay, spec),
            goal_reward=self.goal_reward,
            fix=fix,
        )
        if store.binding.overrides("add") and (self.dataset or self._prefill):
            raise UsageError(
                f"{type(store.binding.hooks).__name__}.add gets only what is collected, so it would miss the steps of "
                f"{'dataset' if self.dataset else 'prefill_dataset'}. Rewrite transitions in read, which gets them all."
            )
        place = "in the host's memory" if store.is_on_host else "on the device"
        logger.info("Replay: %s observations, %.2f GB, %s.", f"{capacity:,}", store.n_bytes / 1e9, place)
        return store

    def values(self, store: ReplayStore) -> dict[str, Any]:
        """Returns the settings as they are recorded. A user's `Replay` shows its attributes."""
        hooks = store.binding.hooks
        shown = self._settings.replay and functools.partial(type(hooks), **vars(hooks))
        found = {"replay_capacity": store.ring.capacity, "replay": shown}
        return flat_values(self._settings) | self._source_names | found

    def make_source(
        self,
        problem: Problem,
        solution: Solution,
        store: ReplayStore,
        devices: Devices,
        collector: Collector | None,
        dump: Dump | None,
    ) -> ReplaySource:
        algorithm, pace = solution.algorithm, solution.pace
        assert isinstance(algorithm, ReplayAlgorithm)
        if hindsight := store.binding.hindsight:
            algorithm = algorithm._replace(observe=hindsight.observing_goals(algorithm.observe))

        def read_prefill() -> Iterator[Transitions]:
            assert self._prefill
            source.prefill_fingerprint = self._prefill.dataset.fingerprint()
            pieces = self._prefill.read(store.ring.capacity, problem.observation_space, problem.action_space)
            return map(self._clipped, pieces)

        experience: Experience
        if self.dataset:
            read_shard = functools.partial(self._read_shard, self.dataset)
            experience = StoredExperience(algorithm, store, read_shard, self._shard_schedule, devices, pace)
        else:
            assert collector
            prefill = read_prefill if self._prefill else None
            experience = ReplayedExperience(algorithm, store, collector, devices, pace, prefill, dump is not None)
        fingerprints = {"dataset": self._dataset_fingerprint} if self.dataset else {}
        source = ReplaySource(collector, experience, dump, fingerprints, self._prefill, problem.action_space)
        return source

    def _find_goal_reward(self, problem: Problem, resources: contextlib.ExitStack) -> GoalReward:
        if not self.has_terminal_observations:
            raise UsageError(
                "hindsight needs the goal that each episode's last step achieved, and the dataset lacks that "
                "observation. Add next_observations to it, or leave hindsight out."
            )
        space = unmasked_space(problem.observation_space)
        return GoalReward(*self._spaces_from, space, resources, self._clips_rewards)

    def _capacity_for_dataset(self, dataset: Dataset, pace: Pace) -> tuple[int, str]:
        """Also returns what would make it smaller."""
        if pace.n_trajectories:
            raise UsageError("n_trajectories_per_epoch is for a run that collects. With a dataset, set it to None.")
        given, sizes = self._settings.replay_capacity, sorted(dataset.shard_sizes)
        capacity = sum(sizes[-self._shard_schedule.n_resident :])
        if capacity > (given or capacity):
            raise UsageError(
                f"replay_capacity is {given:,}, and the dataset needs {capacity:,} at a time. Set it to None."
            )
        return (
            capacity,
            "Lower n_resident_shards." if self._shard_schedule.n_resident > 1 else "Give a smaller dataset.",
        )

    def _capacity_for_collecting(
        self, network: PolicyNetwork, pace: Pace, n_envs: int, default: int
    ) -> tuple[int, str]:
        """Also returns what would make it smaller."""
        least = 4 * pace.round_size + network.history.length * n_envs
        if given := self._settings.replay_capacity:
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
        if self.is_replay_saved:
            needs.append((self.saved_settings.get("replay_capacity") or 0, "Set a lower replay_capacity."))
        elif self._prefill and (size := sum(self._prefill.dataset.shard_sizes)) > needs[0][0]:
            needs.append((size + needs[0][0], "To keep only the end of prefill_dataset, set replay_capacity."))
        return max(needs)

    def _read_shard(self, dataset: Dataset, shard: int) -> Iterator[Transitions]:
        if dataset.fingerprint() != self._dataset_fingerprint:
            raise RunError(
                f"The dataset {dataset.name} has changed since this trainer opened it. Put it back; or start the run "
                "again, with allow_new_data=True."
            )
        return map(self._clipped, dataset.read(shard))

    def _clipped(self, transitions: Transitions) -> Transitions:
        return transitions._replace(reward=transitions.reward.clip(-1, 1)) if self._clips_rewards else transitions


def check_batch_size(network: PolicyNetwork, spec: ReplaySpec, shapes: Learner, devices: Devices) -> None:
    history = network.history
    example_bytes = bytes_held(
        lambda *arguments: network.apply(*arguments).parameters,
        shapes,
        lambda n: history.look(history.initial_carry(n), blank_observations(network.observation_space, n))[0],
    )
    check_batch_fits("batch_size", spec.batch_size, example_bytes, devices)


def _choose_hooks(given: Any, spec: ReplaySpec) -> Replay:
    needed = _made("default_replay", spec.default_replay or Replay)
    hooks = needed if given is None else _made("replay", given)
    if not isinstance(hooks, kind := type(needed)):
        raise UsageError(f"This algorithm needs a {kind.__name__}. Make {type(hooks).__name__} a subclass of that.")
    return hooks


def _made(name: str, given: Any) -> Replay:
    try:
        hooks = given() if callable(given) else given
    except TypeError as error:
        raise UsageError(
            f"{name} cannot be built without arguments ({summarize(error)}). Give it them all, or give the object."
        ) from error
    if not isinstance(hooks, Replay):
        raise UsageError(
            f"{name} must be a subclass of traxel.extend.Replay, but is {describe(given)!r}. In gin: @MyReplay."
        )
    return hooks
