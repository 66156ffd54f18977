"""Joins an algorithm to a source of experience."""

import abc
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError
from traxel.rl.collectors.collector import CollectionSettings, Collector
from traxel.rl.collectors.factory import make_collector
from traxel.rl.datasets.dump import Dump
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.host.wrappers import OBSERVATION_MEAN
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.reading import can_be_masked
from traxel.rl.envs.registry import (
    DEFAULT_N_ENVS,
    EnvSettings,
    info_keys,
    is_gymnasium_id,
    is_ready_made,
    is_same_env,
    open_env,
    stored_env,
)
from traxel.rl.envs.video import VideoEnv
from traxel.rl.evaluation.periodic import USUAL_STEP_CAP, Evaluation, EvaluationSettings, StopAtReturn
from traxel.rl.evaluation.wrapper_statistics import check_can_normalize, normalized_shape
from traxel.rl.experience.experience import FusedCall
from traxel.rl.experience.fresh import FreshExperience
from traxel.rl.live_policy import LivePolicy, Training
from traxel.rl.masks import unmasked_space
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.bodies import former_default
from traxel.rl.networks.from_world_model import copy_world_model, with_world_models_body
from traxel.rl.policy import Policy
from traxel.rl.problem import Problem, Solution, check_asks_for_its_replay, whole_multiple
from traxel.rl.replay.reader import ReplayReader
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay_setup import ReplaySetup, check_batch_size
from traxel.rl.running.source import RLSource
from traxel.rl.running.stepping import EpochStepping
from traxel.rl.spaces import Space, check_same_spaces
from traxel.rl.tracking.info_curves import InfoCurves, missing_key_error
from traxel.rl.tracking.metrics import EVALUATION_SECONDS, OF_COLLECTING
from traxel.rl.types import Algorithm
from traxel.seeds import KeyData, derive_seed
from traxel.settings import checks, signatures
from traxel.settings.checks import PathLike, Settings
from traxel.settings.constructors import keywords_of
from traxel.settings.flat import flat_settings, flat_values, typed_as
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
from traxel.trainer.tracking.stock_metrics import EPOCH_SECONDS
from traxel.trainer.trainer import Trainer, check_path

logger = logging.getLogger(__name__)

_EVALUATION_IS_OFF = "Evaluation is off. It needs n_eval_episodes, and an environment of its own as eval_env."


@dataclasses.dataclass(frozen=True)
class RLSettings(Settings):
    """The settings that every RL trainer takes."""

    body: BodySettings
    envs: EnvSettings
    collection: CollectionSettings
    evaluation: EvaluationSettings
    run: RunSettings


class PolicyBasedTrainer(Trainer):
    """Collects and learns, an epoch at a time. A step is one environment step.

    A subclass gives only `solve`, and may set `default_n_envs`. See docs/extending.md.

    Args:
      train_env: A Gymnasium id, a function that returns an environment, or an environment. A dataset needs none.
      eval_env: The same for evaluation, if it differs.
      output_dir: The run's folder, or None to write no files.
      shared: The settings of every RL trainer, as one group or as flat keywords.
      replay_settings: Those of a trainer whose `solve` gives a `ReplayAlgorithm`, likewise.

    Attributes:
      observation_space, action_space: Those of one environment, or of the dataset.
    """

    default_n_envs = DEFAULT_N_ENVS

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
        self._replay_setup = ReplaySetup(replay_settings, shared.envs, shared.collection, places)
        train_env, envs = self._replay_setup.choose_env(train_env, eval_env, shared.envs)
        shared = dataclasses.replace(shared, envs=envs)
        if shared.envs.work_beside_workers and not shared.envs.n_workers:
            raise UsageError("work_beside_workers would be ignored, because n_workers is 0. Raise that.")
        if shared.collection.async_mode and shared.envs.env_backend == "auto" and is_gymnasium_id(train_env):
            shared = dataclasses.replace(shared, envs=dataclasses.replace(shared.envs, env_backend="gymnasium"))
        self._shared = dataclasses.replace(shared, evaluation=_with_saved_step_cap(shared.evaluation, places))
        self._train_env, self._eval_env = train_env, eval_env
        self._body = with_world_models_body(shared.body, places)
        self._env_groups: list[EnvGroup] = []
        self._store: ReplayStore | None = None
        self._replay_values: dict[str, Any] = {}
        super().__init__(output_dir, **flat_values(shared.run))
        if self._collector:
            is_compiled = self.settings["env_backend"] == "compiled"
            kind = "compiled with the update" if is_compiled else "stepped by Gymnasium on the host"
            logger.info("Environment: %d x %s, %s.", self._problem.n_envs, self.settings["env_name"], kind)

    @abc.abstractmethod
    def solve(self, problem: Problem) -> Solution:
        """Builds the algorithm, with its network and optimizers."""

    @functools.cached_property
    def policy(self) -> Policy:
        """As `load_policy` gives one, but it always has the present weights. Using it never changes training."""
        if self._run.why_unusable == NOT_STARTED:
            raise UsageError("There is no policy before the run has started. Use it after reset, or in a step hook.")
        env, settings = self._played

        def envs_in_use() -> tuple[list[EnvGroup], list[EnvGroup]]:
            groups = [] if self._is_closed else self._env_groups
            return [group for group in groups if group is self._stepped_env], groups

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
        if self._run.why_unusable == NOT_STARTED:
            raise UsageError("There is no replay before the run has started. Use it after reset, or in a step hook.")
        if self._store is None:
            raise UsageError(f"{type(self).__name__} has no replay buffer. trajectory_dump_dir records its play.")
        return ReplayReader(self._store, self._solution.network, self.devices, lambda: Clock(float(self.step)))

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every training environment, wherever it runs, and returns their answers in order."""
        if self._run.why_unusable == NOT_STARTED:
            raise UsageError(
                "call_envs cannot be called before the run has started. Call it in a step hook; a resume repeats the "
                "earlier calls by itself."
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
        start_time, seed = time.perf_counter(), derive_seed(self.random_seed, "evaluation", self.step)
        played = self._evaluation.run(self.learner, self._source.statistics(), seed, self.step, self.writer(EVAL))
        self.writer(EVALUATION_SECONDS.mode).scalar(EVALUATION_SECONDS.tag, time.perf_counter() - start_time, self.step)
        scores, info = hosts.gather(played)[0]  # Every host plays the same episodes, and the chief's count.
        return scores | self._info_curves.points(EVAL, info, self._shared.evaluation.n_eval_episodes, self.history)

    def next_fused_call(self, clock: Clock) -> FusedCall | None:
        """Returns what the next `train_step` is going to call, if that is one pure function."""
        return self._source.experience.next_fused_call(self.learner, self.epoch, clock)

    def _build_spec(self) -> TrainerSpec:
        shared, train_env, eval_env = self._shared, self._train_env, self._eval_env
        env, problem = self._pose_problem(train_env)
        if problem.body.model is None:
            model = former_default(problem.observation_space, self._places, shared.run.init_checkpoint)
            problem = dataclasses.replace(problem, body=dataclasses.replace(problem.body, model=model))
        self._problem = problem
        self.observation_space = unmasked_space(self._problem.observation_space)
        self.action_space = self._problem.action_space
        self._solution = solution = self._problem.check(self.solve(self._problem))
        own = of_training(check_declared(self, self.declared_metrics))
        self._declared = DeclaredMetrics([*solution.metrics, *own])
        network, pace, n_envs = solution.network, solution.pace, self._problem.n_envs
        network.split_batch = self.devices.split_batch
        self._collector: Collector | None = None
        self._dump: Dump | None = None
        if env is not None:
            actor, shape = solution.algorithm.actor, (pace.round_size // n_envs, n_envs)
            is_on_policy = solution.replay is None
            keeps_resets = isinstance(solution.algorithm, Algorithm) and solution.algorithm.takes_reset_steps
            self._collector = make_collector(
                env, actor, self.devices, shape, shared.collection, is_on_policy, keeps_resets
            )
            if path := shared.collection.trajectory_dump_dir:
                self._dump = Dump(path, network, n_envs, stored_env(train_env, shared.envs))
        self._source = self._make_source(solution)
        evaluation = shared.evaluation
        played = train_env if eval_env is None else eval_env, shared.envs.for_evaluation(eval_env, train_env)
        self._stepped_env, self._played = env, played
        self._evaluation = self._make_evaluation(*played) if self._should_evaluate(train_env, eval_env) else None
        self._info_curves = info = self._make_info_curves(env, eval_env is None or is_same_env(eval_env, train_env))
        self._source.final_check = info.check_all_appeared
        self._source.could_use_masks = can_be_masked(self.action_space) and not shared.envs.action_masks
        self._stepping = EpochStepping(
            self, self._callbacks, self._source, self._declared, pace, n_envs, evaluation.eval_every_n, info
        )
        environments: dict[str, Any] = {
            "environment": stored_env(*played),
            "train_environment": stored_env(train_env, shared.envs),
        }
        if log_info := shared.envs.reading.log_info:
            environments["log_info"] = list(log_info.items())
        backend = env and ("compiled" if isinstance(env, CompiledEnv) else "gymnasium")
        target, has_world_model = evaluation.stop_at_return, self._body.init_policy_from_world_model_output_dir
        scores = [*self._evaluation.metrics, *info.metrics(EVAL)] if self._evaluation else []
        return TrainerSpec(
            self._stepping,
            settings={
                "env_name": train_env,
                "eval_env": eval_env,
                **flat_values(shared.envs, shared.collection, evaluation),
                "env_backend": backend or shared.envs.env_backend,
                "n_envs": n_envs,
                "n_hosts": self.devices.n_hosts,
                "n_interactions_per_epoch": None if pace.n_trajectories else pace.epoch_size,
                **flat_values(network.settings),
                **solution.settings,
                **self._replay_values,
            },
            source=self._source,
            vital_settings=solution.vital_settings,
            network_spec=lambda: self._describe_network() | environments,
            metrics=[
                *(OF_COLLECTING if self._collector else ()),
                *info.metrics("rl"),
                *scores,
                EVALUATION_SECONDS,
                EPOCH_SECONDS,
            ],
            step_metrics=[metric for metric in solution.metrics if self._declared[metric.tag].mode == metric.mode],
            eval_curves=[metric.curve for metric in scores],
            why_no_evaluation=None if self._evaluation else _EVALUATION_IS_OFF,
            callbacks=[] if target is None else [StopAtReturn(target, min(evaluation.eval_temperatures))],
            warm_start=functools.partial(copy_world_model, network=network) if has_world_model else None,
        )

    def _pose_problem(self, train_env: Any) -> tuple[CompiledEnv | EnvGroup | None, Problem]:
        """Also returns the environment to collect in, if there is to be any collecting."""
        settings, n_hosts = self._shared.envs, self.devices.n_hosts
        if self._replay_setup.dataset:
            spaces = self._replay_setup.spaces_of_dataset(bool(self._shared.evaluation.n_eval_episodes))
            epoch_size = self._shared.collection.n_interactions_per_epoch
            return None, Problem(*spaces, self._body, settings.n_envs or self.default_n_envs, epoch_size, True)
        n_envs = whole_multiple("n_envs", settings.n_envs, self.default_n_envs, n_hosts, "the hosts")
        share = dataclasses.replace(settings, n_envs=settings.n_envs and n_envs // n_hosts)
        env = self._open_env(train_env, share, n_envs // n_hosts)
        if isinstance(env, EnvGroup):
            n_envs = env.n_envs * n_hosts
        return env, Problem(
            env.observation_space,
            env.action_space,
            self._body,
            n_envs,
            self._shared.collection.n_interactions_per_epoch,
        )

    def _make_source(self, solution: Solution) -> RLSource:
        check_asks_for_its_replay(solution)
        setup, collector, dump = self._replay_setup, self._collector, self._dump
        if isinstance(solution.algorithm, Algorithm):
            setup.refuse_all(type(self).__name__)
            assert collector
            experience = FreshExperience(solution.algorithm, collector, solution.pace, dump is not None)
            return RLSource(collector, experience, dump)
        self._store = setup.make_store(self._problem, solution, self.devices)
        self._replay_values = setup.values(self._store)
        return setup.make_source(self._problem, solution, self._store, self.devices, collector, dump)

    def _check_shapes(self, shapes: Learner) -> None:
        solution = self._solution
        if solution.replay and not isinstance(solution.algorithm, Algorithm):
            check_batch_size(solution.network, solution.replay, shapes, self.devices)

    def _make_info_curves(self, train_env: CompiledEnv | EnvGroup | None, is_one_env: bool) -> InfoCurves:
        both = {"rl": train_env, EVAL: self._evaluation.env if self._evaluation else None}
        envs, reading = {mode: env for mode, env in both.items() if env is not None}, self._shared.envs.reading
        if reading.log_info and not envs:
            raise UsageError("log_info would be ignored, since this run plays no environment. Leave it out.")
        for key, reduction in reading.log_info.items():
            logger.info("info[%r] is logged as its %s over each episode.", key, reduction)
        for env in envs.values() if reading.log_info else ():
            if isinstance(env, CompiledEnv) and (
                missing := sorted(reading.log_info.keys() - (given := info_keys(env)))
            ):
                raise missing_key_error(missing[0], given, "when it was traced")

        def followed() -> set[Curve]:
            stoppers = [each for each in self._callbacks.named.values() if isinstance(each, EarlyStopping)]
            return {*self._score_curves.best.by_label.values(), *(stopper.curve for stopper in stoppers)}

        return InfoCurves(
            reading, {mode: functools.partial(info_keys, env) for mode, env in envs.items()}, is_one_env, followed
        )

    def _describe_network(self) -> dict[str, Any]:
        return self._solution.network.spec()

    def _open_env(self, env: Any, settings: EnvSettings, default_n_envs: int) -> CompiledEnv | EnvGroup:
        opened = open_env(env, settings, default_n_envs, self._monitor.worker_setup)
        if isinstance(opened, EnvGroup):
            self._resources.callback(opened.close)
            if any(opened.identities & group.identities for group in self._env_groups):
                raise UsageError(
                    "Evaluation would play the very environment that training is using. Make the factory return a "
                    "new one each time, pass another as eval_env, or set n_eval_episodes=0."
                )
            self._env_groups.append(opened)
        return opened

    def _should_evaluate(self, train_env: Any, eval_env: Any) -> bool:
        settings = self._shared.evaluation
        if not settings.n_eval_episodes:
            if eval_env is not None:
                raise UsageError("eval_env would be ignored, because n_eval_episodes is 0. Raise that.")
            return False
        if train_env is None and eval_env is None:
            logger.warning("The dataset names no environment that is installed, so there is no evaluation. Give one.")
            return False
        if self._collector and is_ready_made(train_env) and (eval_env is None or eval_env is train_env):
            why = "Evaluation needs environments of its own, and none can be made from a ready-made train_env."
            unasked = EvaluationSettings(), EvaluationSettings(max_timestep_eval=USUAL_STEP_CAP)
            if eval_env is not None or settings not in unasked:
                raise UsageError(f"{why} Pass another as eval_env.")
            logger.warning("%s It is off: pass eval_env to turn it on, or n_eval_episodes=0 to confirm.", why)
            return False
        return True

    def _make_evaluation(self, env: Any, env_settings: EnvSettings) -> Evaluation:
        settings, video_env = self._shared.evaluation, None
        n_rounds = math.ceil(settings.n_eval_episodes / self._problem.n_envs)
        opened = self._open_env(env, env_settings, math.ceil(settings.n_eval_episodes / n_rounds))
        check_same_spaces(self._problem, opened, "eval_env", "train_env" if self._collector else "the dataset")
        check_can_normalize(opened, "eval_env", self._source.statistics())
        if (
            self._collector
            and normalized_shape(opened) is not None
            and OBSERVATION_MEAN not in self._source.statistics()
        ):
            raise UsageError("eval_env has a NormalizeObservation wrapper, and train_env has none. Wrap them alike.")
        if settings.eval_video_steps:
            if not self._shared.run.should_write_summaries:
                raise UsageError(
                    "eval_video_steps would be ignored, since should_write_summaries is False. Set it to 0."
                )
            video_env = VideoEnv(env, env_settings)
            self._resources.callback(video_env.close)
        return Evaluation(
            opened,
            video_env,
            self._solution.algorithm.actor,
            self.devices,
            settings,
            self._shared.collection.clip_rewards,
        )


def _with_saved_step_cap(settings: EvaluationSettings, places: Sequence[Path | None]) -> EvaluationSettings:
    """A run that began when 20,000 was the default keeps it, so that its scores stay comparable."""
    if (
        settings.max_timestep_eval == "auto"
        and (saved_settings(*places) or {}).get("max_timestep_eval") == USUAL_STEP_CAP
    ):
        return dataclasses.replace(settings, max_timestep_eval=USUAL_STEP_CAP)
    return settings
