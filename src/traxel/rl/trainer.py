"""Joins an algorithm to a source of experience."""

import abc
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError, non_finite_error
from traxel.models.model import Tree
from traxel.rl import reports
from traxel.rl.collectors.collector import CollectionSettings, Collector
from traxel.rl.collectors.factory import make_collector
from traxel.rl.datasets.dump import Dump
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.host.wrappers import OBSERVATION_MEAN, Statistics
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.registry import (
    DEFAULT_N_ENVS,
    EnvSettings,
    is_gymnasium_id,
    is_ready_made,
    open_env,
    stored_env,
)
from traxel.rl.envs.video import FilmedEnv
from traxel.rl.evaluation.periodic import USUAL_STEP_CAP, Evaluation, EvaluationSettings
from traxel.rl.evaluation.wrapper_statistics import check_can_normalize, normalized_shape, statistics_of
from traxel.rl.experience.experience import Experience
from traxel.rl.experience.fresh import FreshExperience
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.from_world_model import copy_world_model, with_world_models_body
from traxel.rl.problem import Problem, Solution, whole_multiple
from traxel.rl.spaces import check_same_spaces
from traxel.rl.types import Algorithm
from traxel.seeds import derive_seed
from traxel.settings.checks import PathLike, Settings
from traxel.settings.describe import is_described_by
from traxel.settings.flat import flat_values
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.checkpoints.reading import saved_settings
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import under
from traxel.trainer.settings import Budget, RunSettings
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import EVAL, Scores
from traxel.trainer.trainer import Trainer, check_path

logger = logging.getLogger(__name__)

_SETTINGS_THAT_END_EPISODES = ("env_name", "env_kwargs", "env_backend", "n_envs", "len_history_for_policy")


@dataclasses.dataclass(frozen=True)
class RLSettings(Settings):
    """The settings that every RL trainer takes."""

    body: BodySettings
    envs: EnvSettings
    collection: CollectionSettings
    evaluation: EvaluationSettings
    run: RunSettings


class _UnreadEpoch(NamedTuple):
    start: int
    end: int
    reports: list[reports.Report]
    timings: dict[str, float]
    check: Callable[[], None] | None


class PolicyBasedTrainer(Trainer):
    """Collects and learns, an epoch at a time. A step is one environment step.

    A subclass gives only `solve`, and may set `default_n_envs`. See docs/extending.md.

    Args:
      train_env: A Gymnasium id, a function that returns an environment, or an environment. A dataset needs none.
      eval_env: The same for evaluation, if it differs.
      output_dir: The run's folder, or None to write no files.
      shared: The settings of every RL trainer.
    """

    default_n_envs = DEFAULT_N_ENVS

    def __init__(self, train_env: Any, eval_env: Any, output_dir: PathLike | None, shared: RLSettings) -> None:
        super().__init__(shared.run)
        if shared.envs.work_beside_workers and not shared.envs.n_workers:
            raise UsageError("work_beside_workers would be ignored, because n_workers is 0. Raise that.")
        if shared.collection.async_mode and shared.envs.env_backend == "auto" and is_gymnasium_id(train_env):
            shared = dataclasses.replace(shared, envs=dataclasses.replace(shared.envs, env_backend="gymnasium"))
        places = check_path("output_dir", output_dir), shared.run.resume_from
        self._shared = shared = dataclasses.replace(shared, evaluation=_with_saved_step_cap(shared.evaluation, places))
        self._inherited_statistics: Statistics = {}
        self._open_identities: set[int] = set()
        try:
            self._body = with_world_models_body(shared.body, places)
            env, self._problem = self._pose_problem(train_env)
            solution = self._problem.check(self.solve(self._problem))
            self._algorithm, self._pace, n_envs = solution.algorithm, solution.pace, self._problem.n_envs
            self._network = solution.network
            self._network.split_batch = self._devices.split_batch
            self._collector: Collector | None = None
            self._dump: Dump | None = None
            if env is not None:
                shape = self._pace.round_size // n_envs, n_envs
                self._collector = make_collector(
                    env,
                    self._algorithm.actor,
                    self._devices,
                    shape,
                    shared.collection,
                    is_on_policy=solution.replay is None,
                )
                if path := shared.collection.trajectory_dump_dir:
                    self._dump = Dump(path, solution.network, n_envs, stored_env(train_env, shared.envs))
            self._experience = self._make_experience(solution)
            played = train_env if eval_env is None else eval_env, shared.envs.for_evaluation(eval_env, train_env)
            self._evaluation = self._make_evaluation(*played) if self._should_evaluate(train_env, eval_env) else None
            environments = {
                "environment": stored_env(*played),
                "train_environment": stored_env(train_env, shared.envs),
            }
            backend = env and ("compiled" if isinstance(env, CompiledEnv) else "gymnasium")
            settings = {
                "env_name": train_env,
                "eval_env": eval_env,
                **flat_values(shared.envs, shared.collection, shared.evaluation),
                "env_backend": backend or shared.envs.env_backend,
                "n_envs": n_envs,
                "n_hosts": self._devices.n_hosts,
                "n_interactions_per_epoch": None if self._pace.n_trajectories else self._pace.epoch_size,
                **flat_values(solution.network.settings),
                **solution.settings,
            }
            self._launch(
                output_dir,
                settings=settings,
                spec=lambda: self._network_spec() | environments,
                vital_settings=solution.vital_settings,
                eval_curves=[(EVAL, tag) for tag in self._evaluation.tags] if self._evaluation else [],
                eval_every_n=shared.evaluation.eval_every_n,
            )
        except BaseException:
            self.close()
            raise
        if backend:
            kind = "compiled with the update" if backend == "compiled" else "stepped by Gymnasium on the host"
            logger.info("Environment: %d x %s, %s.", n_envs, self.settings["env_name"], kind)

    @abc.abstractmethod
    def solve(self, problem: Problem) -> Solution:
        """Builds the algorithm, with its network and optimizers."""

    def _pose_problem(self, train_env: Any) -> tuple[CompiledEnv | EnvGroup | None, Problem]:
        """Also returns the environment to collect in, if there is to be any collecting."""
        settings, n_hosts = self._shared.envs, self._devices.n_hosts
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

    def _make_experience(self, solution: Solution) -> Experience:
        assert isinstance(solution.algorithm, Algorithm)
        assert self._collector is not None
        return FreshExperience(solution.algorithm, self._collector, solution.pace, self._dump is not None)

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
        settings, filmed = self._shared.evaluation, None
        n_rounds = math.ceil(settings.n_eval_episodes / self._problem.n_envs)
        opened = self._open_env(env, env_settings, math.ceil(settings.n_eval_episodes / n_rounds))
        check_same_spaces(self._problem, opened, "eval_env", "train_env" if self._collector else "the dataset")
        check_can_normalize(opened, "eval_env", self._statistics())
        if self._collector and normalized_shape(opened) is not None and OBSERVATION_MEAN not in self._statistics():
            raise UsageError("eval_env has a NormalizeObservation wrapper, and train_env has none. Wrap them alike.")
        if settings.eval_video_steps:
            if not self._run.should_write_summaries:
                raise UsageError(
                    "eval_video_steps would be ignored, since should_write_summaries is False. Set it to 0."
                )
            filmed = FilmedEnv(env, env_settings)
            self._resources.callback(filmed.close)
        return Evaluation(
            opened, filmed, self._algorithm.actor, self._devices, settings, self._shared.collection.clip_rewards
        )

    def _init_learner(self, key: PRNGKeyArray) -> Learner:
        return self._algorithm.init(key)

    def _network_spec(self) -> dict[str, Any]:
        return self._network.spec()

    def _start_afresh(self, init_checkpoint: Path | None) -> None:
        has_world_model = self._body.init_policy_from_world_model_output_dir is not None
        if has_world_model and init_checkpoint:
            raise UsageError("init_checkpoint and init_policy_from_world_model_output_dir are both set. Keep one.")
        super()._start_afresh(init_checkpoint)
        self._inherited_statistics = {}
        if init_checkpoint and not self._run.init_prefixes and self._statistics():
            # Weights mean nothing without the statistics that their inputs were normalized by.
            self._inherited_statistics = statistics_of(find_weights(init_checkpoint))
        if has_world_model:
            self._learner = copy_world_model(self._learner, self._network)

    def _restore(self, checkpoint: Checkpoint, origin: Path | None, init_checkpoint: Path | None) -> None:
        super()._restore(checkpoint, origin, init_checkpoint)
        self._inherited_statistics = statistics_of(checkpoint)

    def _start_source(self, checkpoint: Checkpoint | None) -> None:
        self._unread: _UnreadEpoch | None = None
        self._is_in_mid_epoch = False
        episodes_go_on = self._start_collector(checkpoint)
        self._learner = self._experience.start(self._learner, self.random_seed, checkpoint, episodes_go_on)
        own = None if self._folder.is_new_branch else checkpoint
        played, old_path = (under("played", own.source), own.settings["trajectory_dump_dir"]) if own else ({}, None)
        if self._dump:
            self._dump.start(played, old_path, episodes_go_on)
        elif played:
            raise UsageError(
                f"trajectory_dump_dir was {old_path}, and without it the play that this run has saved would be lost. "
                "Keep it; or go on in a new output_dir, with resume_from."
            )

    def _start_collector(self, checkpoint: Checkpoint | None) -> bool:
        """Returns whether every environment is in the episode where the checkpoint left it."""
        saved = under("collector", checkpoint.source) if checkpoint else {}
        if self._collector is None:
            return False
        if checkpoint is None or not saved:
            self._collector.start(self.random_seed, 0, self._inherited_statistics)
            return False
        old = checkpoint.settings
        changed = [
            name for name in _SETTINGS_THAT_END_EPISODES if not is_described_by(self._given_values[name], old[name])
        ]
        if self.settings["env_backend"] == "gymnasium" and old["n_hosts"] != self.settings["n_hosts"]:
            changed.append("the number of hosts")
        if changed:
            self._collector.start(self.random_seed, int(saved["episode"].max()) + 1, self._inherited_statistics)
        reason = f"{changed[0]} has changed" if changed else self._collector.resume(self.random_seed, saved)
        if reason:
            logger.warning("The resume is inexact, and new episodes begin: %s.", reason)
        return not reason

    def _source_state(self) -> Tree:
        parts = {"collector": self._collector, "replay": self._experience, "played": self._dump}
        return {name: part.state() for name, part in parts.items() if part}

    def _statistics(self) -> Statistics:
        return self._collector.statistics() if self._collector else {}

    def _run_entries(self) -> Checkpoint:
        """The wrappers' statistics go wherever the weights do. At step 0 they are those from before the first reset."""
        checkpoint, statistics = super()._run_entries(), self._statistics() if self.step else self._inherited_statistics
        for name, array in statistics.items():
            if not np.isfinite(array).all():
                raise non_finite_error(f"the wrappers' {name}", self.step, "Bound what the environment gives them.")
        if statistics:
            checkpoint.network_spec["wrapper_statistics"] = statistics
        return checkpoint

    def _logs(self) -> Mapping[str, Log]:
        return {**self._experience.logs(), **({"played": self._dump} if self._dump else {})}

    def _finish(self) -> None:
        if self._dump and hosts.is_chief():
            self._dump.write(lambda: self._folder.saved_rows("played"))

    def _advance(self) -> None:
        if self._unread is None and not self._is_in_mid_epoch:
            self._last_report_time = time.perf_counter()
        self._learner, n_steps, parts = self._experience.run_epoch(self._learner, self.epoch, self._clock())
        self._is_in_mid_epoch = not n_steps
        if self._is_in_mid_epoch:
            return
        # The device is busy with this epoch while the one before is logged.
        self._settle()
        timings, check = (
            (self._collector.take_timings(), self._collector.deferred_check()) if self._collector else ({}, None)
        )
        self._unread = _UnreadEpoch(self.step, self.step + n_steps, parts, timings, check)
        self.step += n_steps
        self.epoch += 1

    def _settle(self, *, ends_run: bool = False) -> None:
        if self._unread is None:
            return
        (start, step, parts, timings, check), self._unread = self._unread, None
        if check:
            check()
        report, summaries = reports.join(parts), self._folder.summaries
        reports.check(report, start, step, self._problem.n_envs)
        if self._dump and report.played:
            self._dump.add(report.played, self._pace.round_size // self._problem.n_envs)
        now = time.perf_counter()
        seconds, self._last_report_time = now - self._last_report_time, now
        for folder, scalars in reports.scalars(report).items():
            summaries.log(folder, step, scalars)
        if self._collector:
            summaries.write_scalar("rl", "rl/n_interactions_per_second", step, (step - start) / seconds)
        for tag, duration in timings.items():
            summaries.write_scalar("timing", tag, step, duration)
        summaries.write_scalar("timing", "timing/epoch", step, seconds)

    def _final_step(self, budget: Budget) -> int:
        size, ends = self._pace.epoch_size, []
        if budget.steps is not None:
            ends.append(budget.steps + (self.step - budget.steps) % size)
        if budget.n_epochs is not None:
            usual = self.step // self.epoch if self._pace.n_trajectories and self.epoch else size
            ends.append(self.step + (budget.n_epochs - self.epoch) * usual)
        return min(ends)

    def _evaluate(self) -> Scores:
        if self._evaluation is None:
            raise UsageError("Evaluation is off. It needs n_eval_episodes, and an environment of its own as eval_env.")
        start_time, seed = time.perf_counter(), derive_seed(self.random_seed, "evaluation", self.step)
        # Every host plays the same episodes, and the chief's count.
        scores = hosts.gather(
            self._evaluation.run(self._learner, self._statistics(), seed, self.step, self.writer(EVAL))
        )[0]
        self._folder.summaries.write_scalar("timing", "timing/policy_eval", self.step, time.perf_counter() - start_time)
        return {(EVAL, tag): value for tag, value in scores.items()}


def _with_saved_step_cap(settings: EvaluationSettings, places: Sequence[Path | None]) -> EvaluationSettings:
    """A run that began when 20,000 was the default keeps it, so that its scores stay comparable."""
    if (
        settings.max_timestep_eval == "auto"
        and (saved_settings(*places) or {}).get("max_timestep_eval") == USUAL_STEP_CAP
    ):
        return dataclasses.replace(settings, max_timestep_eval=USUAL_STEP_CAP)
    return settings
