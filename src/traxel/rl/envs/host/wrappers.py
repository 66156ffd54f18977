"""What Traxel reads from an environment's wrappers: its time limit, and the statistics by which it normalizes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.wrappers.utils import RunningMeanStd

Statistics = dict[str, npt.NDArray[Any]]
"""The state of one environment's `NormalizeObservation` and `NormalizeReward`, by names such as "obs_rms/mean"."""

OBSERVATION_MEAN = "obs_rms/mean"
_MOMENTS = ("obs_rms", "return_rms")
_RETURN_SO_FAR = "discounted_reward"
STATISTICS_ATTRIBUTES = (*_MOMENTS, _RETURN_SO_FAR)
LIMIT_ATTRIBUTES = ("_max_episode_steps", "max_episode_steps")

_FROZEN_COUNT = 2.0**100
_ATARI_FRAMES = "max_num_frames_per_episode"
_USUAL_ATARI_FRAMES = 108_000


def time_limit_of(env: Any) -> int | None:
    """Returns a length that no episode passes, if the environment or a wrapper declares one."""
    layers = layers_of(env)
    limits = [getattr(layer, name, None) for layer in layers for name in LIMIT_ATTRIBUTES]
    limits.append(_atari_frames(layers[-1]))
    return max((int(x) for x in limits if isinstance(x, int | float | np.integer) and 0 < x < np.inf), default=None)


def read_statistics(env: Any) -> Statistics:
    """Returns copies, or nothing if the environment has no such wrapper."""
    statistics: Statistics = {}
    for name, wrapper in _normalizers(env).items():
        moments = getattr(wrapper, name)
        statistics |= {f"{name}/{part}": np.array(getattr(moments, part)) for part in ("mean", "var", "count")}
        if name == "return_rms" and hasattr(wrapper, _RETURN_SO_FAR):
            statistics[_RETURN_SO_FAR] = np.array(getattr(wrapper, _RETURN_SO_FAR))
    return statistics


def write_statistics(env: Any, statistics: Statistics) -> None:
    """Sets those that the environment has. It writes in place, since several environments may share their moments."""
    for name, wrapper in _normalizers(env).items():
        moments, mean = getattr(wrapper, name), statistics.get(f"{name}/mean")
        if mean is not None and mean.shape == moments.mean.shape:
            moments.mean, moments.var = mean.copy(), statistics[f"{name}/var"].copy()
            moments.count = float(statistics[f"{name}/count"])
        if name == "return_rms" and hasattr(wrapper, _RETURN_SO_FAR) and _RETURN_SO_FAR in statistics:
            setattr(wrapper, _RETURN_SO_FAR, statistics[_RETURN_SO_FAR].copy())


def pooled(of_each: Iterable[Statistics]) -> Statistics:
    """Returns the mean and variance of all that the environments saw, with the count of an average one."""
    result: dict[str, Any] = {}
    of_each = list(of_each)
    for name in _MOMENTS:
        if holders := [each for each in of_each if f"{name}/mean" in each]:
            means, variances, counts = (
                np.array([each[f"{name}/{part}"] for each in holders], np.float64) for part in ("mean", "var", "count")
            )
            mean = np.average(means, axis=0, weights=counts)
            variance = np.average(variances + (means - mean) ** 2, axis=0, weights=counts)
            result |= {f"{name}/mean": mean, f"{name}/var": variance, f"{name}/count": counts.mean()}
    return {name: np.asarray(value) for name, value in result.items()}


def frozen(statistics: Statistics) -> Statistics:
    """Returns them with so large a count that nothing moves them.

    `update_running_mean` cannot do that in another process, where only the outermost wrapper's can be reached.
    """
    return {name: np.array(_FROZEN_COUNT) if name.endswith("/count") else x for name, x in statistics.items()}


def layers_of(env: Any) -> list[Any]:
    """Outermost first. A wrapper of either Gym keeps what it wraps as `env`."""
    layers = [env]
    while hasattr(inner := _own(layers[-1], "env"), "step") and not any(inner is layer for layer in layers):
        layers.append(inner)
    return layers


def _own(layer: Any, name: str) -> Any:
    return getattr(layer, "__dict__", {}).get(name)


def _normalizers(env: Any) -> dict[str, Any]:
    layers = reversed(layers_of(env))
    return {name: layer for layer in layers for name in _MOMENTS if isinstance(_own(layer, name), RunningMeanStd)}


def _atari_frames(env: Any) -> int | None:
    """A step takes a frame at least. ALE's vector environment keeps its limit to itself."""
    kinds = {kind.__name__ for kind in type(env).__mro__ if kind.__module__.startswith("ale_py")}
    if "AtariVectorEnv" in kinds:
        return (env.spec.kwargs if env.spec else {}).get(_ATARI_FRAMES, _USUAL_ATARI_FRAMES)
    return env.ale.getInt(_ATARI_FRAMES) if "AtariEnv" in kinds else None
