"""Scores a loaded policy, with the evaluators that training uses."""

import contextlib
import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np

from traxel.errors import RunError, UsageError
from traxel.imports import import_env_module, named_by
from traxel.rl.collectors.factory import make_evaluator
from traxel.rl.envs.arguments import check_env_kwargs
from traxel.rl.envs.backends import ENV_BACKENDS, is_gymnasium_id
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.reading import SUCCESS, SUCCESS_RATE
from traxel.rl.envs.registry import EnvSettings, is_same_env, open_env
from traxel.rl.envs.video import VideoEnv
from traxel.rl.evaluation.periodic import step_cap_for
from traxel.rl.evaluation.video_files import video_file
from traxel.rl.evaluation.wrapper_statistics import check_can_normalize, normalizing_by, statistics_of
from traxel.rl.masks import is_masked
from traxel.rl.networks.exported import LoadedNetwork
from traxel.rl.spaces import build_space, check_same_spaces, lies_within
from traxel.rl.tracking import tallies
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, Natural, OptionalCount, OptionalPath, Settings
from traxel.settings.describe import describe
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.state import Learner


@dataclasses.dataclass(frozen=True)
class PlaySettings(Settings):
    """The episodes.

    Attributes:
      n_episodes: How many episodes to play, each to its end.
      temperature: The scale of the sampling noise; 0 is greedy. None means the policy's own.
      max_timestep: Truncates an episode at this length. None means the run's `max_timestep_eval`.
      seed: Chooses the episodes and the policy's noise. It gives the same episodes however many follow.
      env_kwargs: Arguments for the environment. For the run's own environment they add to those that it had.
      env_backend: 'compiled' plays the JAX port, and 'ale' ALE's vector environment. None plays Gymnasium's own.
    """

    n_episodes: Count = 10
    temperature: Annotated[float | None, checks.optional(checks.number(0))] = None
    max_timestep: OptionalCount = None
    seed: Natural = 0
    env_kwargs: Annotated[dict[str, Any] | None, checks.optional(check_env_kwargs)] = None
    env_backend: Annotated[str | None, checks.optional(checks.one_of(ENV_BACKENDS))] = None


@dataclasses.dataclass(frozen=True)
class VideoSettings(Settings):
    """Video.

    Attributes:
      video: A .gif or .mp4 file to record the first episodes in.
      n_video_episodes: How many episodes the video shows. None means 1.
      overwrite: Whether to replace an earlier video of that name.
    """

    video: OptionalPath = None
    n_video_episodes: OptionalCount = None
    overwrite: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "n_video_episodes", "overwrite":
            if getattr(self, name) and not self.video:
                raise UsageError(f"{name} would be ignored. Name a file as video.")


class Score(NamedTuple):
    """The result of `Policy.evaluate`. Returns are raw: neither clipped nor normalized by the trainer.

    Attributes:
      mean: The mean return.
      std: The standard deviation of the returns.
      returns: Each episode's return.
      lengths: Each episode's length.
      env_name: The name of the environment that was played.
      n_cut: How many episodes `max_timestep` truncated. Their returns are partial.
      info: The mean over episodes of each key in the run's `log_info` that they gave.
      success_rate: The fraction of episodes that succeeded, or None if none gave `is_success`.
    """

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    env_name: str
    n_cut: int = 0
    info: Mapping[str, float] = {}
    success_rate: float | None = None


def play(
    network: LoadedNetwork,
    learner: Learner,
    checkpoint: Checkpoint,
    env: Any,
    settings: PlaySettings,
    recording: VideoSettings,
) -> Score:
    if (recording.n_video_episodes or 1) > settings.n_episodes:
        raise UsageError(f"n_video_episodes is more than n_episodes ({settings.n_episodes}). Raise that.")
    if recording.video and settings.env_backend in ("compiled", "ale"):
        raise UsageError(f"env_backend is {settings.env_backend!r}, which cannot be drawn. Leave out that or video.")
    env, env_settings = choose_env(env, checkpoint, settings)
    # With one environment, the first episodes are the same however many follow, with a video or without.
    opened = VideoEnv(env, env_settings) if recording.video else open_env(env, env_settings, default_n_envs=1)
    with contextlib.ExitStack() as cleanup:
        devices, step_cap = Devices(1), cleanup.enter_context(as_in_training(opened, network, checkpoint, settings))
        if isinstance(opened, VideoEnv) and recording.video:
            add_frame = cleanup.enter_context(
                video_file(recording.video, opened.frames_per_second, recording.overwrite)
            )
            opened.record(recording.n_video_episodes or 1, add_frame)
        evaluator = make_evaluator(opened, network.actor(), devices, settings.n_episodes, step_cap, clip_rewards=False)
        episodes = evaluator.play(devices.place(learner), settings.seed, settings.temperature or 0.0)
    reading = env_settings.reading
    means = tallies.means(
        reading, tallies.totals(reading, np.asarray(episodes.tallies, np.float64)), settings.n_episodes
    )
    info = {key: mean for key, (mean, is_given) in means.items() if is_given and mean is not None}
    success_rate = info.pop(SUCCESS, info.get(SUCCESS_RATE))
    score = score_of(episodes.raw_return, episodes.length, env, int(episodes.is_cut.sum()))
    return score._replace(info=info, success_rate=success_rate)


@contextlib.contextmanager
def as_in_training(
    env: CompiledEnv | EnvGroup, network: LoadedNetwork, checkpoint: Checkpoint, settings: PlaySettings
) -> Iterator[int | None]:
    """Checks that an environment suits the policy, and gives its wrappers the run's statistics. Yields the step cap.

    The environment is closed at the end.
    """
    with contextlib.nullcontext() if isinstance(env, CompiledEnv) else contextlib.closing(env):
        _check_spaces(env, network, checkpoint)
        check_can_normalize(env, "The environment", statistics_of(checkpoint))
        with normalizing_by(env, statistics_of(checkpoint)):
            yield step_cap_for(env, settings.max_timestep or checkpoint.settings["max_timestep_eval"])


def _check_spaces(env: CompiledEnv | EnvGroup, network: LoadedNetwork, checkpoint: Checkpoint) -> None:
    """A policy that has had only a dataset may know only some of an environment's actions."""
    is_narrower = _had_no_env(checkpoint) and lies_within(network.action_space, env.action_space)
    action_space = env.action_space if is_narrower else network.action_space
    trained = types.SimpleNamespace(observation_space=network.observation_space, action_space=action_space)
    check_same_spaces(trained, env, "The environment", "the policy")


def _had_no_env(checkpoint: Checkpoint) -> bool:
    return checkpoint.settings["env_name"] is None and checkpoint.settings.get("eval_env") is None


def check_return(index: int, raw_return: float) -> None:
    if not np.isfinite(raw_return):
        raise RunError(f"Episode {index} had a reward or observation that is not finite. Fix the environment.")


def score_of(raw_returns: Any, lengths: Any, env: Any, n_cut: int) -> Score:
    returns = np.asarray(raw_returns, np.float64)
    for index, raw_return in enumerate(returns):
        check_return(index, raw_return)
    return Score(
        float(returns.mean()), float(returns.std()), returns.tolist(), list(map(int, lengths)), describe(env), n_cut
    )


def choose_env(env: Any, checkpoint: Checkpoint, settings: PlaySettings) -> tuple[Any, EnvSettings]:
    """By default it is the one that the run evaluated on. An id of the run's has the arguments that it had there."""
    kwargs, spec = settings.env_kwargs or {}, checkpoint.network_spec
    if env is None:
        if spec["environment"] is None:
            reason = (
                "The run has had only a dataset, which names no environment."
                if _had_no_env(checkpoint)
                else "The run's environment was made by code of your own, so a checkpoint cannot name it."
            )
            raise UsageError(
                f"{reason} Pass it as `env`, or on the command line give an id: --env_name=my_module:MyEnv-v0."
            )
        env = spec["environment"]["id"]
        path = checkpoint.reading.path
        with named_by(path) if path else contextlib.nullcontext():
            import_env_module(env)
    known = filter(None, [spec["environment"], spec.get("train_environment")])
    if own := next((each for each in known if is_same_env(env, each["id"])), None):
        kwargs = own["kwargs"] | kwargs
    elif isinstance(env, str) and is_same_env(env, checkpoint.settings["env_name"]):
        missing = [name for name in checkpoint.settings["env_kwargs"] or {} if name not in kwargs]
        if missing:
            raise UsageError(
                f"The run made {env} with arguments that its checkpoint does not hold: {', '.join(missing)}. "
                "Give them as env_kwargs."
            )
    has_masks = is_masked(build_space(spec["observation_space"]))
    backend = settings.env_backend or ("gymnasium" if is_gymnasium_id(env) else "auto")
    return env, EnvSettings(
        env_backend=backend, env_kwargs=kwargs, action_masks=has_masks, log_info=dict(spec.get("log_info", ()))
    )
