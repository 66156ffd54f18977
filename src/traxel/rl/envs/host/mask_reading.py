"""Finds the action masks of host environments, and puts them beside the observations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.envs.host.infos import value_in
from traxel.rl.envs.host.wrappers import layers_of
from traxel.rl.envs.reading import FROM_INFO, FROM_METHOD, FROM_OBSERVATION
from traxel.rl.spaces import Space


def method_of(env: Any) -> Callable[[], Any] | None:
    """Returns the outermost layer's `action_masks`."""
    return next((method for layer in layers_of(env) if callable(method := getattr(layer, masks.METHOD, None))), None)


def source_of(observation_space: Space, has_method: bool) -> str:
    """Returns where to look for the mask. A method goes before `info`, since a wrapper may narrow an inner mask."""
    return FROM_OBSERVATION if masks.has_key(observation_space) else FROM_METHOD if has_method else FROM_INFO


def stack_masks(action_space: Space, given: Sequence[Any], terminated: Any, truncated: Any) -> Any:
    """Copies one mask of each environment. None stands for a missing one, which only an episode's last step may be."""
    stacked = np.ones((len(given), masks.n_options(action_space)))
    for index, mask in enumerate(given):
        if terminated[index] or (mask is None and truncated[index]):
            continue
        if mask is None:
            raise UsageError(
                f"action_masks is True, but the environment gave no mask. Give one in {FROM_INFO}, from `reset` and "
                f"from `step`; in {FROM_OBSERVATION}; or by {FROM_METHOD}(). Or leave action_masks out."
            )
        stacked[index] = masks.in_one_row(action_space, mask)
    if (is_odd := (stacked != 0) & (stacked != 1)).any():
        raise masks.values_error(f"{stacked[is_odd][0]:g}")
    return stacked.astype(np.uint8)


def made_allowed(env: Any, observation: Any, info: Any, action: Any) -> Any:
    """As `masks.made_allowed`, for one environment and what it has just given. It may give no mask by itself."""
    method = method_of(env)
    source = source_of(env.observation_space, method is not None)
    holder = observation if source == FROM_OBSERVATION else info
    if (given := method() if method and source == FROM_METHOD else value_in(holder, masks.KEY)) is None:
        return action
    return masks.made_allowed(env.action_space, action[None], masks.in_one_row(env.action_space, given)[None])[0]
