"""Action masks. However an environment offers one, it travels beside the observation, under a reserved key.

So collectors, replay buffers and checkpoints carry it as they do any other part of an observation.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl.spaces import Space

MASK = "__action_mask__"
OBSERVATION = "__observation__"


def n_options(action_space: Space) -> int:
    """Returns a mask's length: one entry for each option of each choice, end to end."""
    if isinstance(action_space, spaces.Discrete):
        return int(action_space.n)
    if isinstance(action_space, spaces.MultiDiscrete):
        return int(action_space.nvec.sum())
    raise UsageError(
        f"action_masks is for Discrete and MultiDiscrete actions, and these are {action_space}. Leave it out."
    )


def masked_space(observation_space: Space, action_space: Space) -> Space:
    """In a mask, 1 allows an option."""
    mask = spaces.Box(0, 1, (n_options(action_space),), np.uint8)
    return spaces.Dict({MASK: mask, OBSERVATION: observation_space})


def is_masked(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def unmasked_space(space: Any) -> Space:
    return space[OBSERVATION] if is_masked(space) else space


def join(observation: Any, mask: Any) -> dict[str, Any]:
    return {MASK: mask, OBSERVATION: observation}


def split(space: Space, observations: Any) -> tuple[Any, Any]:
    """Returns the observations alone, and the masks or None."""
    return (observations[OBSERVATION], observations[MASK]) if is_masked(space) else (observations, None)
