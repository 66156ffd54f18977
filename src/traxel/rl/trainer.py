"""Joins an algorithm to a source of experience."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError
from traxel.rl.collectors.collector import CollectionSettings, Collector
from traxel.rl.collectors.factory import make_collector
from traxel.rl.datasets.dump import Dump
from traxel.rl.env_setup import EnvSetup, with_backend
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.reading import can_be_masked
from traxel.rl.envs.registry import (
    DEFAULT_N_ENVS,
    EnvSettings,
    env_backend_of,
    stored_env,
    time_limit,
)
from traxel.rl.evaluation.periodic import USUAL_STEP_CAP, EvaluationSettings, StopAtReturn
from traxel.rl.experience.experience import FusedCall
from traxel.rl.experience.fresh import FreshExperience
from traxel.rl.live_policy import LivePolicy, Training
from traxel.rl.masks import unmasked_space
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.bodies import former_default
from traxel.rl.networks.from_world_model import copy_world_model, with_world_models_body
from traxel.rl.phases.imagination_setup import set_up_imagination
from traxel.rl.phases.phase import Phase
from traxel.rl.phases.settings import ImaginationSettings
from traxel.rl.policy import Policy
from traxel.rl.problem import Problem, Solution, check_asks_for_its_replay, has_small_updates, whole_multiple
from traxel.rl.replay.reader import ReplayReader
from traxel.rl.replay.replay import Replay
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay_setup import ReplaySetup, check_batch_size
from traxel.rl.running.source import RLSource
from traxel.rl.running.stepping import EpochStepping
from traxel.rl.spaces import Space
from traxel.rl.tracking.goal_rewards import GoalRewardCheck
from traxel.rl.tracking.health import Health
from traxel.rl.tracking.metrics import EVALUATION_SECONDS, OF_COLLECTING
from traxel.rl.types import Algorithm
from traxel.secrets import redact_text
from traxel.seeds import KeyData, derive_seed
from traxel.settings import checks, signatures
from traxel.settings.checks import PathLike, Settings
from traxel.settings.constructors import keywords_of
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.trainer.callbacks.early_stopping import EarlyStopping
from traxel.trainer.checkpoints.reading import saved_settings
from traxel.trainer.distributed import hosts
from traxel.trainer.run import NOT_STARTED
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.settings import RunSettings
from traxel.trainer.spec import TrainerSpec
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import EVAL, Curve
from traxel.trainer.tracking.metrics import DeclaredMetrics, check_declared, of_training
from traxel.trainer.tracking.summaries import Summaries
from traxel.trainer.tracking.timing import working_seconds
from traxel.trainer.trainer import Trainer, check_path

logger = logging.getLogger(__name__)

Group = TypeVar("Group", bound=Settings)

_HOW_IT_IS_STEPPED = {
    "compiled": "compiled with the update",
    "ale": "stepped by ALE's vector environment",
    "gymnasium": "stepped by Gymnasium on the host",
}
_EVALUATION_IS_OFF = "Evaluation is off. It needs n_eval_episodes, and an environment of its own as eval_env."


@dataclasses.dataclass(frozen=True)
class RLSettings(Settings):
    """The settings that every RL trainer takes, as one group for `flat_settings`."""

    body: BodySettings
    envs: EnvSettings
    collection: CollectionSettings
    evaluation: EvaluationSettings
    run: RunSettings
    imagination: ImaginationSettings = dataclasses.field(default_factory=ImaginationSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.envs.work_beside_workers and not self.envs.n_workers:
            raise UsageError("work_beside_workers would be ignored, because n_workers is 0. Raise that.")
        if self.evaluation.eval_video_steps and not self.run.should_write_summaries:
            raise UsageError("eval_video_steps would be ignored, since should_write_summaries is False. Set it to 0.")


@documented()
class PolicyBasedTrainer(Trainer):
    """The base of every RL trainer. It collects and learns, an epoch at a time, and counts environment steps.

    A new algorithm implements only `solve`, and may set `default_n_envs`.

    Args:
      train_env (str | Callable | Env | None): The environment: a Gymnasium id, a class or function that makes one, or a
        ready-made Gymnasium, vector or `CompiledEnv` environment. Only offline RL needs none.
      eval_env (str | Callable | Env | None): The environment to evaluate in, which must have the same spaces. None
        makes another like `train_env`.
      shared: The settings of every RL trainer as one group, for a subclass that uses `flat_settings`.
      replay_settings: The replay buffer's settings as one group, for a subclass that has a `ReplayAlgorithm`.

    Attributes:
      observation_space (Space): The observation space of one environment, or of the dataset.
      action_space (Space): The action space of one environment, or of the dataset.
    """

    default_n_envs = DEFAULT_N_ENVS
    _learns_a_world_model = False

    observation_space: Space
    action_space: Space

    @typed_as(signatures.PolicyBasedTrainer)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        shared: RLSettings | None = None,
        replay_settings: ReplaySettings | None = None,
    ) -> None:
        assert shared
        assert replay_settings
        if train_env is None and replay_settings.dataset is None and "dataset" in keywords_of(type(self)):
            raise UsageError(f"{type(self).__name__} needs an environment to collect in, or a dataset. Give one.")
        self._places = places = check_path("output_dir", output_dir), shared.run.resume_from
        self._imagination = set_up_imagination(shared.imagination, shared.body, replay_settings, places)
        if not (self._imagination or self._learns_a_world_model):
            shared.imagination.simulation.refuse_all(
                f"n_imagined_steps is 0, so {type(self).__name__} imagines nothing"
            )
        self._replay_setup = ReplaySetup(replay_settings, shared.envs, shared.collection, places)
        train_env, envs = self._replay_setup.choose_env(train_env, eval_env, shared.envs)
        shared = dataclasses.replace(shared, envs=with_backend(train_env, envs, shared.collection.async_mode, places))
        self._shared = dataclasses.replace(shared, evaluation=_with_saved_step_cap(shared.evaluation, places))
        self._train_env, self._eval_env = train_env, eval_env
        self._body, self._takes_torso = with_world_models_body(shared.body, places, is_imagined=bool(self._imagination))
        self._store: ReplayStore | None = None
        super().__init__(output_dir, **flat_values(shared.run))
        if self._collector:
            kind = _HOW_IT_IS_STEPPED[self.settings["env_backend"]]
            logger.info("Environment: %d x %s, %s.", self._problem.n_envs, self.settings["env_name"], kind)

    @abc.abstractmethod
    def solve(self, problem: Problem) -> Solution:
        """Builds the algorithm, with its network and optimizers.

        Args:
          problem: The spaces, the body and the number of environments that the algorithm must suit.
        """

    @functools.cached_property
    def policy(self) -> Policy:
        """As `load_policy` gives one, but it always has the present weights. Using it never changes training."""
        self._require_started("There is no policy", "Use it after reset, or in a step hook.")
        env, settings = self._envs.played

        def envs_in_use() -> tuple[list[EnvGroup], list[EnvGroup]]:
            groups = [] if self._is_closed else self._envs.groups
            return [group for group in groups if group is self._envs.collecting], groups

        training = Training(
            lambda: (self.learner, self._source.statistics(), self.step),
            self._handler.for_inference,
            env,
            settings.env_kwargs,
            envs_in_use,
        )
        return LivePolicy(self._solution.network, training)

    @functools.cached_property
    def replay(self) -> ReplayReader:
        """Reads the replay buffer as it is at each call: its `size`, `transitions()` and `sample(n)`."""
        self._require_started("There is no replay", "Use it after reset, or in a step hook.")
        if self._store is None:
            raise UsageError(f"{type(self).__name__} has no replay buffer. trajectory_dump_dir records its play.")
        return self._read_replay(self._store)

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every training environment, wherever it runs, and returns their answers in order.

        Args:
          name: The method to call, or an attribute to read. It is looked up through the wrappers.
          *args (data): The method's arguments: None, numbers, strings, bytes and arrays, in lists, tuples, sets and
            dicts.
          **kwargs (data): The method's keyword arguments, of the same kinds.
        """
        self._require_started(
            "call_envs cannot be called", "Call it in a step hook; a resume repeats the earlier calls by itself."
        )
        self._run.require_usable()
        if self._collector is None:
            raise UsageError("A run on a dataset has no training environments to call. Leave call_envs out.")
        answers = self._collector.call_envs(checks.text("The method's name", name), args, kwargs)
        self._source.note_statistics()
        self._run.note_unsaved_work(self.learner)
        return answers

    def init_learner(self, key: PRNGKeyArray) -> Learner:
        return self._solution.algorithm.init(key)

    def train_step(self, key: KeyData, clock: Clock) -> Mapping[str, Any]:
        """Collects and learns for an epoch. Its own metrics are read an epoch later, so it returns none."""
        self._stepping.run_epoch(clock)
        return {}

    def measure(self, key: KeyData) -> Mapping[str, Any]:
        if self._evaluation is None:
            return {}
        start_time, seed = working_seconds(), derive_seed(self.random_seed, "evaluation", self.step)
        played = self._evaluation.run(self.learner, self._source.statistics(), seed, self.step, self.writer(EVAL))
        self.writer(EVALUATION_SECONDS.mode).scalar(EVALUATION_SECONDS.tag, working_seconds() - start_time, self.step)
        scores, info = hosts.gather(played)[0]  # Every host plays the same episodes, and the chief's count.
        return scores | self._info_curves.points(EVAL, info, self._shared.evaluation.n_eval_episodes, self.history)

    def next_fused_call(self, clock: Clock) -> FusedCall | None:
        """Returns what the next `train_step` is going to call, if that is one pure function and all of an epoch."""
        source = self._source
        return None if source.phases else source.experience.next_fused_call(self.learner, self.epoch, clock)

    def _build_spec(self) -> TrainerSpec:
        shared = self._shared
        self._envs = EnvSetup(self._train_env, self._eval_env, shared.envs, self._resources, self._monitor.worker_setup)
        self._problem = problem = self._pose_problem()
        self.observation_space, self.action_space = unmasked_space(problem.observation_space), problem.action_space
        self._solution = solution = problem.check(self.solve(problem))
        solution.network.split_batch = self.devices.split_batch
        if self.devices.n_hosts > 1 and not problem.is_offline and has_small_updates(solution):
            # Between CPUs an all-reduce takes longer than such an update, so each host makes all of it.
            self.devices.splits_updates = not hosts.have_like_processors()
        self._collector = self._make_collector()
        self._source = source = self._make_source()
        source.phases = self._make_phases()
        self._evaluation = self._envs.make_evaluation(
            shared.evaluation,
            problem,
            solution.algorithm.actor,
            self.devices,
            source.statistics(),
            shared.collection.clip_rewards,
        )
        self._info_curves = info = self._envs.make_info_curves(self._evaluation, self._followed_curves)
        source.final_check = info.check_all_appeared
        source.could_use_masks = can_be_masked(self.action_space) and not shared.envs.action_masks
        declared = DeclaredMetrics([*solution.metrics, *of_training(check_declared(self, self.declared_metrics))])
        periods = solution.pace, problem.n_envs, shared.evaluation.eval_every_n
        self._stepping = EpochStepping(self, self._callbacks, source, declared, *periods, info, self._make_health)
        scores = [*self._evaluation.metrics, *info.metrics(EVAL)] if self._evaluation else []
        of_phases, stored_envs = [metric for phase in source.phases for metric in phase.metrics], self._envs.stored()
        return TrainerSpec(
            self._stepping,
            settings=self._recorded_settings(),
            source=source,
            vital_settings=solution.vital_settings,
            network_spec=lambda: self._describe_network() | stored_envs,
            metrics=[*(OF_COLLECTING if self._collector else ()), *info.metrics("rl"), *scores, EVALUATION_SECONDS],
            step_metrics=[*of_phases, *(each for each in solution.metrics if declared[each.tag].mode == each.mode)],
            eval_curves=[metric.curve for metric in scores],
            why_no_evaluation=None if self._evaluation else _EVALUATION_IS_OFF,
            callbacks=self._own_callbacks(),
            warm_start=functools.partial(copy_world_model, network=solution.network) if self._takes_torso else None,
        )

    def _own_callbacks(self) -> list[TrainingStepCallback]:
        callbacks: list[TrainingStepCallback] = []
        evaluation, store = self._shared.evaluation, self._store
        if evaluation.stop_at_return is not None:
            callbacks.append(StopAtReturn(evaluation.stop_at_return, min(evaluation.eval_temperatures)))
        if store and (goal_reward := self._replay_setup.goal_reward):
            callbacks.append(GoalRewardCheck(store, self._solution.network.observation_space, goal_reward))
        return callbacks

    def _with_own_defaults(self, given: Group, **defaults: Any) -> Group:
        """Fills in those that are None. A run that goes on keeps the values that it began with."""
        saved = saved_settings(*self._places) or {}
        unset = {name: saved.get(name, value) for name, value in defaults.items() if getattr(given, name) is None}
        return dataclasses.replace(given, **unset)

    def _pose_problem(self) -> Problem:
        """Opens the environments that collect, if there is to be any collecting."""
        shared, n_hosts, is_offline = self._shared, self.devices.n_hosts, self._replay_setup.dataset is not None
        if is_offline:
            n_envs = shared.envs.n_envs or self.default_n_envs
            spaces = self._replay_setup.spaces_of_dataset(bool(shared.evaluation.n_eval_episodes))
        else:
            n_envs = whole_multiple("n_envs", shared.envs.n_envs, self.default_n_envs, n_hosts, "the hosts")
            env = self._envs.open_for_collecting(n_envs // n_hosts)
            n_envs = env.n_envs * n_hosts if isinstance(env, EnvGroup) else n_envs
            spaces = env.observation_space, env.action_space
        body = self._body
        if body.model is None:
            body = dataclasses.replace(body, model=former_default(spaces[0], self._places, shared.run.init_checkpoint))
        return Problem(*spaces, body, n_envs, shared.collection.n_interactions_per_epoch, is_offline)

    def _make_collector(self) -> Collector | None:
        env, (algorithm, _, pace, *_), n_envs = self._envs.collecting, self._solution, self._problem.n_envs
        if env is None:
            return None
        is_on_policy = isinstance(algorithm, Algorithm)
        keeps_reset_steps = isinstance(algorithm, Algorithm) and algorithm.takes_reset_steps
        shape, settings = (pace.round_size // n_envs, n_envs), self._shared.collection
        return make_collector(env, algorithm.actor, self.devices, shape, settings, is_on_policy, keeps_reset_steps)

    def _make_source(self) -> RLSource:
        setup, solution, collector, dump = self._replay_setup, self._solution, self._collector, None
        check_asks_for_its_replay(solution)
        if collector and (path := self._shared.collection.trajectory_dump_dir):
            dump = Dump(path, solution.network, self._problem.n_envs, stored_env(self._train_env, self._shared.envs))
        if isinstance(solution.algorithm, Algorithm):
            setup.refuse_all(type(self).__name__)
            assert collector
            experience = FreshExperience(solution.algorithm, collector, solution.pace, dump is not None)
            return RLSource(collector, experience, dump)
        self._store = setup.make_store(self._problem, solution, self.devices, self._resources)
        return setup.make_source(self._problem, solution, self._store, self.devices, collector, dump)

    def _make_phases(self) -> list[Phase]:
        if self._imagination is None:
            return []
        env, collector, collection = self._envs.collecting, self._collector, self._shared.collection
        assert env is not None
        assert collector
        solution, n_envs = self._solution_in_imagination()
        return [self._imagination.make_phase(solution, n_envs, self._store, collector, collection, time_limit(env))]

    def _solution_in_imagination(self) -> tuple[Solution, int]:
        """Also returns the number of environments that it was built for."""
        return self._solution, self._problem.n_envs

    def _recorded_settings(self) -> dict[str, Any]:
        """Returns them with their defaults filled in."""
        shared, solution, env = self._shared, self._solution, self._envs.collecting
        backend = env and env_backend_of(env)
        return {
            "env_name": self._train_env,
            "eval_env": self._eval_env,
            **flat_values(shared.envs, shared.collection, shared.evaluation, shared.imagination),
            "env_backend": backend or shared.envs.env_backend,
            "n_envs": self._problem.n_envs,
            "n_hosts": self.devices.n_hosts,
            "n_interactions_per_epoch": None if solution.pace.n_trajectories else solution.pace.epoch_size,
            **flat_values(solution.network.settings),
            **solution.settings,
            **(self._replay_setup.values(self._store) if self._store else {}),
        }

    def _check_shapes(self, shapes: Learner) -> None:
        if replay := self._solution.replay:
            check_batch_size(self._solution.network, replay, shapes, self.devices)

    def _describe_network(self) -> dict[str, Any]:
        return self._solution.network.spec() | (self._imagination.network_spec() if self._imagination else {})

    def _make_health(self, summaries: Summaries) -> Health:
        store = self._store
        # Hindsight, or a replay of the user's own, may give other rewards than are stored.
        is_plain = store and type(store.binding.hooks) is Replay and not store.binding.hindsight
        read_rewards = store.reward_range if store and is_plain else None
        is_warm_start = bool(self.settings["init_checkpoint"] or self._takes_torso or self._imagination)
        label = redact_text(f"{self.output_dir}: ") if self.output_dir else ""
        return Health(self._solution.health_checks, summaries, read_rewards, is_warm_start, label)

    def _followed_curves(self) -> set[Curve]:
        stoppers = [each for each in self._callbacks.named.values() if isinstance(each, EarlyStopping)]
        return {*self._score_curves.best.by_label.values(), *(stopper.curve for stopper in stoppers)}

    def _read_replay(self, store: ReplayStore) -> ReplayReader:
        return ReplayReader(store, self._solution.network, self.devices, self._clock)

    def _require_started(self, refusal: str, fix: str) -> None:
        if self._run.why_unusable == NOT_STARTED:
            raise UsageError(f"{refusal} before the run has started. {fix}")


def _with_saved_step_cap(settings: EvaluationSettings, places: Sequence[Path | None]) -> EvaluationSettings:
    """A run that began when 20,000 was the default keeps it, so that its scores stay comparable."""
    if (
        settings.max_timestep_eval == "auto"
        and (saved_settings(*places) or {}).get("max_timestep_eval") == USUAL_STEP_CAP
    ):
        return dataclasses.replace(settings, max_timestep_eval=USUAL_STEP_CAP)
    return settings
