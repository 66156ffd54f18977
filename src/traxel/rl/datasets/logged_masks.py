"""Finds the action masks in a logged episode, and holds its actions to them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.rl.datasets.dataset import misfit
from traxel.rl.given_masks import as_mask_batch, own_masks
from traxel.rl.masks import KEY
from traxel.rl.networks.distributions import distribution_for


def find_masks(infos: Any, observations: Any) -> Any:
    """Returns those of the observations' own key, or else of the infos, or None."""
    return next((found for found in map(own_masks, (observations, infos)) if found is not None), None)


def checked_masks(file: object, owner: str, action_space: Any, logged: Any, samples: Any) -> Any:
    """Returns a mask for each observation of an episode, whose actions are `samples`."""
    if logged is None:
        raise misfit(file, f"{owner} {KEY}", "is missing")
    try:
        masks = as_mask_batch(action_space, _in_rows(logged), len(samples) + 1)
    except (UsageError, ValueError, TypeError) as error:
        raise misfit(file, f"{owner} {KEY}", f"does not fit ({str(error).rstrip('.')})") from error
    if (step := first_forbidden(action_space, masks[:-1], samples)) is not None:
        action = distribution_for(action_space).to_action(samples[step : step + 1])[0]
        raise misfit(file, f"{owner} action {action} at step {step}", f"is forbidden by its {KEY}, {masks[step]}")
    return masks


def first_forbidden(action_space: Any, masks: Any, samples: Any) -> int | None:
    sizes = np.ravel(getattr(action_space, "nvec", masks.shape[1])).astype(np.int64)
    is_allowed = np.take_along_axis(masks, np.cumsum(sizes) - sizes + samples, axis=1).all(axis=1)
    return None if is_allowed.all() else int(is_allowed.argmin())


def _in_rows(logged: Any) -> Any:
    """Minari stacks each part of a tuple by itself. In the infos, it gives them as a dict of '_index_0' and so on."""
    if isinstance(logged, Mapping):
        logged = tuple(logged[key] for key in sorted(logged, key=lambda key: (len(key), key)))
    return list(zip(*map(_in_rows, logged), strict=True)) if isinstance(logged, tuple) else logged
