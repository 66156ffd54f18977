"""Reads what a host environment's `step` returns, and names what is wrong with it."""

import contextlib
import math
import reprlib
import traceback
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, summarize

_BOOL, _FLOAT = np.dtype(bool), np.dtype(np.float64)
_PLAIN_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_RULE = "`step` must return (observation, reward, terminated, truncated, info)"
_OLD_RULE = f"{_RULE}, or in the old Gym API (observation, reward, done, info)"


def in_new_api(result: Any) -> Any:
    """Takes one environment's result in either API."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise UsageError(f"The environment's {_OLD_RULE}, but gave {_outline(result)}.")
    if len(result) == 5:
        return result
    observation, reward, done, info = result
    if isinstance(info, bool | np.bool_):
        raise UsageError(f"The environment's {_OLD_RULE}, but gave four values and no info. Add a dict as the fifth.")
    if hasattr(info, "get") and info.get("TimeLimit.truncated"):
        return observation, reward, False, done, info
    return observation, reward, done, False, info


def check_vector_result(result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise UsageError(f"A vector environment's {_RULE}, but gave {_outline(result)}.")


def as_outcomes(rewards: Any, terminated: Any, truncated: Any, n_envs: int) -> tuple[Any, Any, Any]:
    """Returns new arrays with an entry for each environment: one of float64, and two of booleans."""
    try:  # The usual case, at every step of a host environment.
        numbers, ends, cuts = np.array(rewards), np.array(terminated), np.array(truncated)
        if ends.dtype is cuts.dtype is _BOOL and numbers.shape == ends.shape == cuts.shape == (n_envs,):
            return numbers if numbers.dtype is _FLOAT else numbers.astype(_FLOAT, casting="safe"), ends, cuts
    except (ValueError, TypeError):
        pass
    return (
        _as_numbers("reward", "one number", rewards, n_envs).astype(np.float64),
        as_flags("terminated flag", terminated, n_envs),
        as_flags("truncated flag", truncated, n_envs),
    )


def as_flags(name: str, values: Any, n_envs: int) -> npt.NDArray[np.bool_]:
    """Whole numbers count as Python counts them. A fraction is more likely a reward in the wrong place."""
    numbers = _as_numbers(name, "True or False", values, n_envs)
    if numbers.dtype.kind == "f" and (is_odd := numbers != numbers.round()).any():
        raise _wrong_value(name, "True or False", numbers[is_odd][0].item())
    return numbers.astype(bool, copy=False)


def as_info_number(key: str, value: Any) -> float:
    """None stands for no value, as NaN does."""
    if value is None or isinstance(value, _PLAIN_NUMBERS):
        return math.nan if value is None else float(value)
    return _as_number(f"info[{key!r}]", "one number, since log_info names it", value)


def refuse_if_unreadable(error: Exception) -> None:
    """Gymnasium's wrappers unpack a result before Traxel sees it, and then fail in words that name no cause."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = [module for module in modules if module.partition(".")[0] not in ("numpy", "functools")][-1]
    if raiser.startswith(("gymnasium.core", "gymnasium.wrappers", "gymnasium.utils.passive", "gymnasium.vector")):
        raise UsageError(
            f"Gymnasium cannot read the result of the environment's step ({summarize(error)}). "
            f"{_RULE}, with an observation that fits the space and a dict as info."
        ) from error


def _as_numbers(name: str, wanted: str, values: Any, n_envs: int) -> npt.NDArray[Any]:
    try:
        stacked = np.array(values)
    except (ValueError, TypeError):  # Some give an array of one number on some steps, and a float on others.
        stacked = np.array(None)
    if stacked.size == n_envs and stacked.dtype.kind in "biuf":
        return stacked if stacked.ndim == 1 else stacked.reshape(n_envs)
    if not (isinstance(values, tuple | list) or stacked.ndim) or len(values) != n_envs:
        raise _wrong_value(name, f"{wanted} for each of its {n_envs} environments", values)
    return np.array([_as_number(name, wanted, value) for value in values])


def _as_number(name: str, wanted: str, value: Any) -> float:
    with contextlib.suppress(ValueError, TypeError):
        (item,) = np.ravel(value).tolist()
        if not isinstance(item, str | bytes):
            return float(item)
    raise _wrong_value(name, wanted, value)


def _wrong_value(name: str, wanted: str, value: Any) -> UsageError:
    return UsageError(f"The environment's {name} must be {wanted}, but is {reprlib.repr(value)}. Check its `step`.")


def _outline(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"{len(result)} values"
    return "None" if result is None else f"one {type(result).__name__}"
