"""Action masks. However an environment offers one, it travels beside the observation, under a reserved key.

So collectors, replay buffers and checkpoints carry it as they do any other part of an observation.
"""

import math
import reprlib
from typing import Any

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl.spaces import OBSERVATION, Space

MASK = "__action_mask__"
KEY, METHOD = "action_mask", "action_masks"
"""The names under which an environment offers its mask."""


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


def has_key(observation_space: Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and KEY in observation_space.spaces


def without_key(observation_space: Any) -> Space:
    """Returns what is left of an environment's own space once the mask has been taken out."""
    if not has_key(observation_space):
        return observation_space
    return spaces.Dict([(key, part) for key, part in observation_space.items() if key != KEY])


def in_one_row(action_space: Any, mask: Any, xp: Any = np) -> Any:
    """Takes one mask as an environment gives it: an array, or Gymnasium's tuple with an array for each choice."""
    sizes = _sizes(action_space)
    try:
        parts = _parts(mask, xp)
    except (ValueError, TypeError) as error:
        raise _wrong_form(action_space, f"is a {type(mask).__name__} that is no array") from error
    if any(part.dtype.kind not in "biuf" for part in parts):
        raise _wrong_form(action_space, f"is {reprlib.repr(mask)}")
    if len(parts) == 1 and parts[0].shape == (sum(sizes),):
        return parts[0]
    rows = [length for part in parts for length in _row_lengths(part.shape)]
    if rows not in (sizes, [sum(sizes)]):
        raise _wrong_form(action_space, f"has the shape {' and '.join(str(part.shape) for part in parts)}")
    return xp.concatenate([part.ravel() for part in parts])


def allows_nothing(action_space: Space, masks: Any) -> Any:
    """Takes NumPy's or JAX's [env, option], and returns for each option whether none of its choice is allowed."""
    xp, sizes = masks.__array_namespace__(), np.array(_sizes(action_space))
    if len(sizes) == 1:
        return xp.broadcast_to(~masks.any(axis=1, keepdims=True), masks.shape)
    counts = xp.diff(masks.cumsum(axis=1, dtype=np.int32)[:, sizes.cumsum() - 1], axis=1, prepend=0)
    return (counts == 0)[:, np.repeat(np.arange(len(sizes)), sizes)]


def made_allowed(action_space: Any, actions: Any, masks: Any) -> Any:
    """Takes NumPy's batches. Each choice that its mask forbids becomes the first option that it allows."""
    rows, starts = np.arange(len(masks)), np.ravel(action_space.start)
    chosen = (actions.reshape(len(masks), -1) - starts).T
    tables = np.split(masks, np.cumsum(_sizes(action_space))[:-1], axis=1)
    allowed = [np.where(table[rows, own], own, table.argmax(axis=1)) for table, own in zip(tables, chosen, strict=True)]
    return (np.stack(allowed, axis=1) + starts).astype(actions.dtype).reshape(actions.shape)


def at_episode_end(action_space: Space, observations: Any, terminated: Any, truncated: Any) -> dict[str, Any]:
    """Nothing is chosen on a final observation, so its mask may allow nothing. A value must still be defined there.

    After a termination everything is allowed. After a cut the mask holds, but in a choice where it allows nothing.
    """
    masks = observations[MASK]
    is_opened = terminated[:, None] | (truncated[:, None] & allows_nothing(action_space, masks))
    return join(observations[OBSERVATION], masks.__array_namespace__().where(is_opened, np.uint8(1), masks))


def empty_error(env_index: int, episode: int, step: int) -> UsageError:
    return UsageError(
        f"The action mask of environment {env_index} allows nothing at step {step} of its episode {episode}, each "
        "counted from 0. Allow at least one option of every choice, or end the episode there."
    )


def values_error(found: object) -> UsageError:
    return UsageError(f"An action mask must hold only 1 or True to allow, and 0 or False to forbid, but holds {found}.")


def _sizes(action_space: Any) -> list[int]:
    return [int(action_space.n)] if isinstance(action_space, spaces.Discrete) else action_space.nvec.ravel().tolist()


def _parts(mask: Any, xp: Any) -> list[Any]:
    if isinstance(mask, tuple | list) and mask and (isinstance(mask[0], tuple | list) or np.ndim(mask[0])):
        return [part for each in mask for part in _parts(each, xp)]
    return [xp.asarray(mask)]


def _row_lengths(shape: tuple[int, ...]) -> list[int]:
    *others, length = [n for n in shape if n != 1] or [1]
    return [length] * math.prod(others)


def _wrong_form(action_space: Space, problem: str) -> UsageError:
    each = ", or be a tuple with an array for each choice" if isinstance(action_space, spaces.MultiDiscrete) else ""
    return UsageError(
        f"An action mask for {action_space} must have {n_options(action_space)} entries, one for each option{each}. "
        f"The environment's {problem}."
    )
