"""How a policy is evaluated, and the tags under which its scores are logged."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from traxel.errors import UsageError, non_finite_error
from traxel.jaxboard import SummaryWriter
from traxel.models.model import Tree
from traxel.rl.collectors.factory import make_evaluator
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.registry import reading_of, time_limit
from traxel.rl.envs.video import VideoEnv
from traxel.rl.evaluation.wrapper_statistics import normalizing_by
from traxel.rl.tracking import tallies
from traxel.rl.tracking.metrics import scores_at, video_at
from traxel.rl.types import Actor
from traxel.settings import checks
from traxel.settings.checks import Natural, OptionalCount, Settings
from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import EVAL, RETURN

USUAL_STEP_CAP = 20_000


def _check_step_cap(name: str, value: Any) -> int | str | None:
    return (
        checks.one_of(["auto"])(name, value)
        if isinstance(value, str)
        else checks.optional(checks.check_count)(name, value)
    )


@dataclasses.dataclass(frozen=True)
class EvaluationSettings(Settings):
    """Evaluation.

    It plays environments of its own, and never changes training.

    Attributes:
      eval_every_n: Evaluates every so many epochs. With None, a run evaluates only at its end.
      n_eval_episodes: The episodes to play at each temperature. 0 turns evaluation off.
      eval_temperatures: The scales of sampling noise to evaluate at. 0 is the greedy, deterministic policy, and 1
        samples as PPO and AWR do in training.
      max_timestep_eval: Truncates an evaluation episode at this length. 'auto' leaves it to the environment's time
        limit, or truncates at 20,000 if there is none. None never truncates.
      eval_video_steps: Above 0, each evaluation also records a video of up to this many steps for TensorBoard. The
        environment must be an id, or a function that takes `render_mode`.
      stop_at_return: Ends the run once an evaluation's mean return, at the lowest temperature, is this or more.
    """

    eval_every_n: OptionalCount = 25
    n_eval_episodes: Natural = 10
    eval_temperatures: Annotated[tuple[float, ...], checks.tuple_of(checks.number(0))] = (0.0,)
    max_timestep_eval: Annotated[int | str | None, _check_step_cap] = "auto"
    eval_video_steps: Natural = 0
    stop_at_return: Annotated[float | None, checks.optional(checks.number())] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eval_temperatures:
            raise UsageError("eval_temperatures is empty. To turn evaluation off, set n_eval_episodes=0.")
        if self.eval_video_steps and not self.n_eval_episodes:
            raise UsageError("eval_video_steps would be ignored, because n_eval_episodes is 0. Raise that.")
        if self.stop_at_return is not None and not self.eval_every_n:
            raise UsageError("stop_at_return would be ignored, because eval_every_n is None. Give it a period.")


class StopAtReturn(TrainingStepCallback):
    """What the setting `stop_at_return` stands for."""

    def __init__(self, target: float, temperature: float) -> None:
        super().__init__()
        self._target, self._tag = target, f"{RETURN}{temperature}"

    def on_ready(self) -> None:
        if (EVAL, self._tag) not in self.loop.eval_curves:
            raise UsageError("stop_at_return follows evaluations, and this run has none. Turn evaluation on.")

    def call_at(self, step: int) -> bool:
        return False

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics[self._tag] >= self._target:
            self.loop.stop(f"The evaluation's return, {metrics[self._tag]:.4g}, has reached {self._target:g}.")


def step_cap_for(env: CompiledEnv | EnvGroup, max_timestep_eval: int | str | None) -> int | None:
    """An automatic cap lies beyond the environment's own limit, so it only ends an episode that ignores that."""
    if not isinstance(max_timestep_eval, str):
        return max_timestep_eval
    return max(USUAL_STEP_CAP, int(time_limit(env) or 0) + 1)


class Evaluation:
    """Scores a policy at each temperature, and records a video if there is a `video_env`."""

    def __init__(
        self,
        env: CompiledEnv | EnvGroup,
        video_env: VideoEnv | None,
        actor: Actor,
        devices: Devices,
        settings: EvaluationSettings,
        clip_rewards: bool,
    ) -> None:
        self._temperatures, self.env, self._video_env = settings.eval_temperatures, env, video_env
        self._scores = {each: scores_at(each, each == min(self._temperatures)) for each in self._temperatures}
        self.metrics = [metric for metrics in self._scores.values() for metric in metrics]
        step_cap = step_cap_for(env, settings.max_timestep_eval)
        self._scorer = make_evaluator(env, actor, devices, settings.n_eval_episodes, step_cap, clip_rewards)
        if video_env:
            self._video_player = make_evaluator(
                video_env, actor, devices, 1, settings.eval_video_steps, clip_rewards=False
            )
            # What cannot be drawn should say so now, and not after the first epochs.
            video_env.reset(np.ones(1, bool), np.zeros(1, np.int64))
            video_env.render()

    def run(
        self, learner: Learner, statistics: Statistics, seed: int, step: int, writer: SummaryWriter
    ) -> tuple[dict[str, float], Tree]:
        """Returns the scores, and the `tallies.totals` of the episodes at the lowest temperature.

        `statistics` are those of training's normalizing wrappers.
        """
        with normalizing_by(self.env, statistics), normalizing_by(self._video_env, statistics):
            return self._run(learner, seed, step, writer)

    def _run(self, learner: Learner, seed: int, step: int, writer: SummaryWriter) -> tuple[dict[str, float], Tree]:
        scores: dict[str, float] = {}
        for temperature in self._temperatures:
            played = self._scorer.play(learner, seed, temperature)
            raw, processed, length, is_cut, columns = (np.asarray(x, np.float64) for x in played)
            if temperature == min(self._temperatures):
                info = tallies.totals(reading_of(self.env), columns)
            if not np.isfinite(raw).all():
                raise non_finite_error("a reward or observation in evaluation", step, "Fix the environment.")
            values = raw.mean(), raw.std(), processed.mean(), processed.std(), length.mean(), is_cut.sum()
            scores |= {metric.tag: float(x) for metric, x in zip(self._scores[temperature], values, strict=True)}
            if self._video_env:
                frames: list[Any] = []
                self._video_env.record(1, frames.append)
                self._video_player.play(learner, seed, temperature)
                video = video_at(temperature)
                writer.describe(video.tag, video.description)
                writer.video(video.tag, frames, step, self._video_env.frames_per_second)
                frames.clear()
        return scores, info
