"""Joins an algorithm to a source of experience."""

import abc
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError, non_finite_error
from traxel.models.contract import Tree
from traxel.rl import evaluation, reports
from traxel.rl.algorithms.contract import Algorithm
from traxel.rl.collectors.compiled import CompiledCollector
from traxel.rl.collectors.contract import CollectionSettings, Collector, Evaluator
from traxel.rl.collectors.host import HostCollector
from traxel.rl.envs.compiled import CompiledEnv
from traxel.rl.envs.filming import FilmedEnv
from traxel.rl.envs.group import EnvGroup
from traxel.rl.envs.opening import DEFAULT_N_ENVS, EnvSettings, blueprint_of_env, is_ready_made, open_env
from traxel.rl.evaluation import EvaluationSettings
from traxel.rl.rollout import EpisodeTotals, Rollout
from traxel.rl.spaces import Space, check_same_spaces
from traxel.seeds import KeyData, derive_seed
from traxel.settings.checks import Settings
from traxel.settings.flat import flat_values
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.devices import as_key
from traxel.trainer.schedules import Schedule
from traxel.trainer.settings import RunSettings
from traxel.trainer.state import Learner
from traxel.trainer.trainer import PathLike, Trainer

logger = logging.getLogger(__name__)

_DEFAULT_STEPS_PER_ENV = 128
_SETTINGS_THAT_END_EPISODES = ("env_name", "env_kwargs", "env_backend", "n_envs", "len_history_for_policy")


@dataclasses.dataclass(frozen=True)
class RLSettings(Settings):
    """The settings that every RL trainer takes."""

    envs: EnvSettings
    collection: CollectionSettings
    evaluation: EvaluationSettings
    run: RunSettings


class Problem(NamedTuple):
    """What an algorithm must suit."""

    observation_space: Space
    action_space: Space
    n_envs: int
    n_interactions_per_epoch: int


class Solution(NamedTuple):
    """An algorithm, and what a run records of it.

    Attributes:
      settings: Its settings by name, with defaults filled in.
      blueprint: Returns plain data from which `load_policy` rebuilds the network.
      vital_settings: Those at whose zero nothing is learned, to warn when one has decayed to it.
    """

    algorithm: Algorithm
    settings: Mapping[str, Any]
    blueprint: Callable[[], Mapping[str, Any]]
    vital_settings: Mapping[str, float | Schedule | None]


class PolicyBasedTrainer(Trainer):
    """Collects a rollout and learns from it, once in each epoch. A step is one environment step.

    A subclass gives only `_solve`.

    Args:
      train_env: A Gymnasium id, a function that returns an environment, or an environment.
      eval_env: The same for evaluation, if it differs.
      output_dir: The run's folder, or None to write no files.
      shared: The settings of every RL trainer.
    """

    def __init__(self, train_env: Any, eval_env: Any, output_dir: PathLike | None, shared: RLSettings) -> None:
        super().__init__(shared.run)
        self._evaluation = shared.evaluation
        self._open_identities: set[int] = set()
        try:
            env = self._open_env(train_env, shared.envs, DEFAULT_N_ENVS)
            self._problem = problem = _pose_problem(env, shared)
            solution = self._solve(problem)
            self._algorithm = solution.algorithm
            self._collector = self._make_collector(env, shared.collection)
            self._evaluator = self._make_evaluator(train_env, eval_env, shared)
            played = train_env if eval_env is None else eval_env, shared.envs.for_evaluation(eval_env)
            self._camera = self._make_camera(*played) if self._evaluation.eval_video_steps else None
            backend = "compiled" if isinstance(env, CompiledEnv) else "gymnasium"
            settings = {
                "env_name": train_env,
                "eval_env": eval_env,
                **flat_values(shared.envs, shared.collection, shared.evaluation),
                "env_backend": backend,
                "n_envs": problem.n_envs,
                "n_interactions_per_epoch": problem.n_interactions_per_epoch,
                **solution.settings,
            }
            environment = blueprint_of_env(*played)
            temperatures = self._evaluation.eval_temperatures if self._evaluator else ()
            self._launch(
                output_dir,
                settings=settings,
                blueprint=lambda: {**solution.blueprint(), "environment": environment},
                vital_settings=solution.vital_settings,
                eval_tags=[tag for temperature in temperatures for tag in evaluation.tags_at(temperature)],
                eval_every_n=self._evaluation.eval_every_n,
            )
        except BaseException:
            self.close()
            raise
        kind = "compiled with the update" if backend == "compiled" else "stepped by Gymnasium on the host"
        logger.info("Environment: %d x %s, %s.", problem.n_envs, self.settings["env_name"], kind)

    @abc.abstractmethod
    def _solve(self, problem: Problem) -> Solution:
        """Builds the algorithm, with its network and optimizers."""

    def _open_env(self, env: Any, settings: EnvSettings, default_n_envs: int) -> CompiledEnv | EnvGroup:
        opened = open_env(env, settings, default_n_envs, self._monitor.worker_setup)
        if isinstance(opened, EnvGroup):
            self._resources.callback(opened.close)
            if opened.identities & self._open_identities:
                raise UsageError(
                    "Evaluation would play the very environment that training is using. Make the factory return a "
                    "new one each time, pass another as eval_env, or set n_eval_episodes=0."
                )
            self._open_identities |= opened.identities
        return opened

    def _make_collector(self, env: CompiledEnv | EnvGroup, settings: CollectionSettings) -> Collector:
        n_envs = self._problem.n_envs
        shape = self._problem.n_interactions_per_epoch // n_envs, n_envs
        arguments = self._algorithm.actor, self._learn_and_report, self._devices, shape, settings
        return CompiledCollector(env, *arguments) if isinstance(env, CompiledEnv) else HostCollector(env, *arguments)

    def _make_evaluator(self, train_env: Any, eval_env: Any, shared: RLSettings) -> Evaluator | None:
        n_episodes = self._evaluation.n_eval_episodes
        if not n_episodes:
            if eval_env is not None:
                raise UsageError("eval_env would be ignored, because n_eval_episodes is 0. Raise that.")
            return None
        if is_ready_made(train_env) and (eval_env is None or eval_env is train_env):
            why = "Evaluation needs environments of its own, and none can be made from a ready-made train_env."
            if eval_env is not None or self._evaluation != EvaluationSettings():
                raise UsageError(f"{why} Pass another as eval_env.")
            logger.warning("%s It is off: pass eval_env to turn it on, or n_eval_episodes=0 to confirm.", why)
            return None
        settings = shared.envs.for_evaluation(eval_env)
        n_rounds = math.ceil(n_episodes / self._problem.n_envs)
        env = self._open_env(train_env if eval_env is None else eval_env, settings, math.ceil(n_episodes / n_rounds))
        check_same_spaces(self._problem, env, "eval_env", "train_env")
        step_cap, clip_rewards = self._evaluation.max_timestep_eval, shared.collection.clip_rewards
        return evaluation.make_evaluator(env, self._algorithm.actor, self._devices, n_episodes, step_cap, clip_rewards)

    def _make_camera(self, env: Any, settings: EnvSettings) -> evaluation.Camera:
        if not self._run.should_write_summaries:
            raise UsageError("eval_video_steps would be ignored, because should_write_summaries is False. Set it to 0.")
        filmed = FilmedEnv(env, settings)
        self._resources.callback(filmed.close)
        return evaluation.Camera(filmed, self._algorithm.actor, self._devices, self._evaluation.eval_video_steps)

    def _init_learner(self, key: PRNGKeyArray) -> Learner:
        return self._algorithm.init(key)

    def _learn_and_report(
        self, learner: Learner, rollout: Rollout, totals: EpisodeTotals, key: KeyData, step: Array
    ) -> tuple[Learner, reports.EpochReport]:
        learner, metrics = self._algorithm.learn(learner, rollout, as_key(key), step)
        return learner, reports.make_report(rollout, totals, metrics)

    def _start_source(self, record: Record | None) -> None:
        self._unread: tuple[int, reports.EpochReport] | None = None
        if record is None:
            self._collector.start(self.random_seed)
            return
        changed = [
            name for name in _SETTINGS_THAT_END_EPISODES if record["settings"].get(name) != self.settings.get(name)
        ]
        if changed:
            self._collector.start(self.random_seed, int(record["source"]["episode"].max()) + 1)
        reason = f"{changed[0]} has changed" if changed else self._collector.resume(self.random_seed, record["source"])
        if reason:
            logger.warning("The resume is inexact, and new episodes begin: %s.", reason)

    def _source_state(self) -> Tree:
        return self._collector.state()

    def _advance(self) -> None:
        if self._unread is None:
            self._last_report_time = time.perf_counter()
        self._learner, report = self._collector.run_epoch(self._learner, self.epoch, self.step)
        # The device is busy with this epoch while the one before is logged.
        self._settle()
        self.step += self._problem.n_interactions_per_epoch
        self.epoch += 1
        self._unread = self.step, report

    def _settle(self, *, ends_run: bool = False) -> None:
        if self._unread is None:
            return
        (step, report), self._unread = jax.device_get(self._unread), None
        n_steps = self._problem.n_interactions_per_epoch
        reports.check_report(report, step - n_steps, step, self._problem.n_envs)
        now = time.perf_counter()
        seconds, self._last_report_time = now - self._last_report_time, now
        summaries = self._folder.summaries
        summaries.log("train", step, {tag: float(value) for tag, value in report.metrics.items()})
        summaries.log("rl", step, reports.episode_metrics(report.episodes))
        summaries.log_timing("rl", "rl/n_interactions_per_second", step, n_steps / seconds)
        summaries.log_timing("timing", "timing/epoch", step, seconds)

    def _step_after_epochs(self, n_epochs: int) -> int:
        return self.step + n_epochs * self._problem.n_interactions_per_epoch

    def _round_up(self, step: int) -> int:
        return step + (self.step - step) % self._problem.n_interactions_per_epoch

    def _evaluate(self) -> dict[str, float]:
        if self._evaluator is None:
            raise UsageError("Evaluation is off. It needs n_eval_episodes, and with a ready-made env, eval_env.")
        start_time = time.perf_counter()
        seed = derive_seed(self.random_seed, "evaluation", self.step)
        scores: dict[str, float] = {}
        for temperature in self._evaluation.eval_temperatures:
            episodes = self._evaluator.play(self._learner, seed, temperature)
            if not np.isfinite(episodes.raw_return).all():
                raise non_finite_error("a reward or observation in evaluation", self.step, "Mend the environment.")
            scores |= evaluation.scores_at(temperature, episodes)
            if self._camera:
                self._camera.film(self._learner, seed, temperature, self.writer("eval"), self.step)
        self._folder.summaries.log_timing("timing", "timing/policy_eval", self.step, time.perf_counter() - start_time)
        return scores


def _pose_problem(env: CompiledEnv | EnvGroup, shared: RLSettings) -> Problem:
    n_envs = env.n_envs if isinstance(env, EnvGroup) else shared.envs.n_envs or DEFAULT_N_ENVS
    n_interactions = shared.collection.n_interactions_per_epoch or n_envs * _DEFAULT_STEPS_PER_ENV
    if n_interactions % n_envs:
        raise UsageError(
            f"n_interactions_per_epoch ({n_interactions}) does not divide among n_envs ({n_envs}). "
            f"Use a multiple of {n_envs}, such as {math.ceil(n_interactions / n_envs) * n_envs}."
        )
    return Problem(env.observation_space, env.action_space, n_envs, n_interactions)
