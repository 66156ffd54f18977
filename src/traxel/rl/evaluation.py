"""How a policy is evaluated, and the tags under which its scores are logged."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from traxel.errors import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.rl.algorithms.contract import Actor
from traxel.rl.collectors.compiled import CompiledEvaluator
from traxel.rl.collectors.contract import Episodes, Evaluator
from traxel.rl.collectors.host import HostEvaluator
from traxel.rl.envs.compiled import CompiledEnv
from traxel.rl.envs.filming import FilmedEnv
from traxel.rl.envs.group import EnvGroup
from traxel.settings import checks
from traxel.settings.checks import Count, Natural, OptionalCount, Settings
from traxel.trainer.devices import Devices
from traxel.trainer.state import Learner

_SCORES = (
    "raw_reward_mean",
    "raw_reward_std",
    "processed_reward_mean",
    "processed_reward_std",
    "length_mean",
)


@dataclasses.dataclass(frozen=True)
class EvaluationSettings(Settings):
    """Evaluation plays environments of its own, and never changes training.

    Attributes:
      eval_every_n: The period in epochs. With None, a run evaluates only at its end.
      n_eval_episodes: Episodes at each temperature. 0 turns evaluation off.
      eval_temperatures: 0 is the greedy policy, and 1 the one that collects.
      max_timestep_eval: Cuts an evaluation episode at this length.
      eval_video_steps: If above 0, each evaluation also films an episode for TensorBoard, cut at this length.
    """

    eval_every_n: OptionalCount = 25
    n_eval_episodes: Natural = 10
    eval_temperatures: Annotated[tuple[float, ...], checks.tuple_of(checks.number(0))] = (0.0,)
    max_timestep_eval: Count = 20_000
    eval_video_steps: Natural = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eval_temperatures:
            raise UsageError("eval_temperatures is empty. To turn evaluation off, set n_eval_episodes=0.")
        if self.eval_video_steps and not self.n_eval_episodes:
            raise UsageError("eval_video_steps would be ignored, because n_eval_episodes is 0. Raise that.")


def make_evaluator(
    env: CompiledEnv | EnvGroup, actor: Actor, devices: Devices, n_episodes: int, step_cap: int, clip_rewards: bool
) -> Evaluator:
    arguments = actor, devices, n_episodes, step_cap, clip_rewards
    return CompiledEvaluator(env, *arguments) if isinstance(env, CompiledEnv) else HostEvaluator(env, *arguments)


class Camera:
    """Films an episode for TensorBoard."""

    def __init__(self, env: FilmedEnv, actor: Actor, devices: Devices, step_cap: int) -> None:
        self._env, self._evaluator = env, HostEvaluator(env, actor, devices, 1, step_cap, clip_rewards=False)
        # What cannot be drawn should say so now, and not after the first epochs.
        env.reset(np.ones(1, bool), np.zeros(1, np.int64))
        env.render()

    def film(self, learner: Learner, seed: int, temperature: float, writer: SummaryWriter, step: int) -> None:
        frames: list[Any] = []
        self._env.film(1, frames.append)
        self._evaluator.play(learner, seed, temperature)
        writer.video(f"eval/episode/temperature_{temperature}", frames, step, self._env.frames_per_second)
        frames.clear()


def tags_at(temperature: float) -> list[str]:
    return [f"eval/{score}/temperature_{temperature}" for score in _SCORES]


def scores_at(temperature: float, episodes: Episodes) -> dict[str, float]:
    raw, processed, length = (np.asarray(values, np.float64) for values in episodes)
    scores = (raw.mean(), raw.std(), processed.mean(), processed.std(), length.mean())
    return dict(zip(tags_at(temperature), map(float, scores), strict=True))
