"""Opens a trainer's environments: those that collect, and those that evaluate."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from traxel.errors import UsageError
from traxel.rl.envs.backends import is_gymnasium_id
from traxel.rl.envs.host.atari import is_atari
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.host.wrappers import OBSERVATION_MEAN, Statistics
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.registry import EnvSettings, info_keys, is_ready_made, is_same_env, open_env, stored_env
from traxel.rl.envs.video import VideoEnv
from traxel.rl.evaluation.periodic import USUAL_STEP_CAP, Evaluation, EvaluationSettings
from traxel.rl.evaluation.wrapper_statistics import check_can_normalize, normalized_shape
from traxel.rl.problem import Problem
from traxel.rl.spaces import check_same_spaces
from traxel.rl.tracking.info_curves import InfoCurves, missing_key_error
from traxel.rl.types import Actor
from traxel.trainer.checkpoints.reading import saved_settings
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.tracking.curves import EVAL, Curve

logger = logging.getLogger(__name__)

Env = CompiledEnv | EnvGroup


def with_backend(env: Any, settings: EnvSettings, is_async: bool, places: Sequence[Any]) -> EnvSettings:
    """Narrows 'auto'. Only a host environment can play beside the update, and a run keeps the games that it began."""
    if settings.env_backend != "auto" or not is_gymnasium_id(env):
        return settings
    needs_gymnasium = (saved_settings(*places) or {}).get("env_backend") == "gymnasium" if is_atari(env) else is_async
    return dataclasses.replace(settings, env_backend="gymnasium") if needs_gymnasium else settings


class EnvSetup:
    """What a trainer makes of `train_env` and `eval_env`.

    Args:
      train_env, eval_env, settings: As they were given.
      resources: Closes what is opened.
      worker_setup: What each worker process runs first.

    Attributes:
      played: The environment that a policy of this run is scored in, and its settings.
      collecting: The environments that collect, once they are open. A run on a dataset has none.
      groups: All host environments that are open.
    """

    def __init__(
        self, train_env: Any, eval_env: Any, settings: EnvSettings, resources: contextlib.ExitStack, worker_setup: Any
    ) -> None:
        self._train_env, self._eval_env, self._settings = train_env, eval_env, settings
        self._resources, self._worker_setup = resources, worker_setup
        self.played = train_env if eval_env is None else eval_env, settings.for_evaluation(eval_env, train_env)
        self.collecting: Env | None = None
        self.groups: list[EnvGroup] = []

    def open_for_collecting(self, n_envs: int) -> Env:
        """Takes this host's share. A ready-made environment has its own number."""
        share = dataclasses.replace(self._settings, n_envs=self._settings.n_envs and n_envs)
        self.collecting = self._open(self._train_env, share, n_envs)
        return self.collecting

    def make_evaluation(
        self,
        settings: EvaluationSettings,
        problem: Problem,
        actor: Actor,
        devices: Devices,
        statistics: Statistics,
        clips_rewards: bool,
    ) -> Evaluation | None:
        """`statistics` are those of training's normalizing wrappers."""
        if not self._should_evaluate(settings):
            return None
        n_rounds, collects = math.ceil(settings.n_eval_episodes / problem.n_envs), self.collecting is not None
        env = self._open(*self.played, math.ceil(settings.n_eval_episodes / n_rounds))
        check_same_spaces(problem, env, "eval_env", "train_env" if collects else "the dataset")
        check_can_normalize(env, "eval_env", statistics)
        if collects and normalized_shape(env) is not None and OBSERVATION_MEAN not in statistics:
            raise UsageError("eval_env has a NormalizeObservation wrapper, and train_env has none. Wrap them alike.")
        video_env = VideoEnv(*self.played) if settings.eval_video_steps else None
        if video_env:
            self._resources.callback(video_env.close)
        return Evaluation(env, video_env, actor, devices, settings, clips_rewards)

    def make_info_curves(self, evaluation: Evaluation | None, followed: Callable[[], set[Curve]]) -> InfoCurves:
        """`followed` gives the curves that settings and callbacks depend on."""
        both = {"rl": self.collecting, EVAL: evaluation.env if evaluation else None}
        envs, reading = {mode: env for mode, env in both.items() if env is not None}, self._settings.reading
        if reading.log_info and not envs:
            raise UsageError("log_info would be ignored, since this run plays no environment. Leave it out.")
        for key, reduction in reading.log_info.items():
            logger.info("info[%r] is logged as its %s over each episode.", key, reduction)
        for env in envs.values():
            if reading.log_info and isinstance(env, CompiledEnv):
                given = info_keys(env)
                if missing := sorted(reading.log_info.keys() - given):
                    raise missing_key_error(missing[0], given, "when it was traced")
        is_one_env = self._eval_env is None or is_same_env(self._eval_env, self._train_env)
        keys_of = {mode: functools.partial(info_keys, env) for mode, env in envs.items()}
        return InfoCurves(reading, keys_of, is_one_env, followed)

    def stored(self) -> dict[str, Any]:
        """Returns what a checkpoint's network spec says of them."""
        environments: dict[str, Any] = {
            "environment": stored_env(*self.played),
            "train_environment": stored_env(self._train_env, self._settings),
        }
        if log_info := self._settings.reading.log_info:
            environments["log_info"] = list(log_info.items())
        return environments

    def _open(self, env: Any, settings: EnvSettings, default_n_envs: int) -> Env:
        opened = open_env(env, settings, default_n_envs, self._worker_setup)
        if isinstance(opened, EnvGroup):
            self._resources.callback(opened.close)
            if any(opened.identities & group.identities for group in self.groups):
                raise UsageError(
                    "Evaluation would play the very environment that training is using. Make the factory return a "
                    "new one each time, pass another as eval_env, or set n_eval_episodes=0."
                )
            self.groups.append(opened)
        return opened

    def _should_evaluate(self, settings: EvaluationSettings) -> bool:
        train_env, eval_env = self._train_env, self._eval_env
        if not settings.n_eval_episodes:
            if eval_env is not None:
                raise UsageError("eval_env would be ignored, because n_eval_episodes is 0. Raise that.")
            return False
        if train_env is None and eval_env is None:
            logger.warning("The dataset names no environment that is installed, so there is no evaluation. Give one.")
            return False
        if self.collecting is not None and is_ready_made(train_env) and (eval_env is None or eval_env is train_env):
            why = "Evaluation needs environments of its own, and none can be made from a ready-made train_env."
            unasked = EvaluationSettings(), EvaluationSettings(max_timestep_eval=USUAL_STEP_CAP)
            if eval_env is not None or settings not in unasked:
                raise UsageError(f"{why} Pass another as eval_env.")
            logger.warning("%s It is off: pass eval_env to turn it on, or n_eval_episodes=0 to confirm.", why)
            return False
        return True
