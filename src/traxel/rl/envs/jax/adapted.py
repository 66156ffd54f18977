"""A compiled environment as a run reads it: with its action mask beside the observation, and the keys to log."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.envs.jax.compiled import CompiledEnv, EnvStep
from traxel.rl.envs.reading import FROM_METHOD, FROM_OBSERVATION, Reading
from traxel.rl.spaces import Space
from traxel.trainer.distributed import hosts

_ODD_VALUE = 2
"""In a mask, for whatever was neither 0 nor 1."""


class AdaptedEnv(CompiledEnv):
    """Wraps the user's `env`, whose state it leaves as it is."""

    def __init__(self, env: CompiledEnv, reading: Reading) -> None:
        self.env, self.reading, self._source = env, reading, _mask_source(env)
        self.observation_space = reading.observation_space(env.observation_space, env.action_space)
        self.action_space, self.max_episode_steps = env.action_space, env.max_episode_steps
        if reading.action_masks and not self._source:
            raise UsageError(
                f"action_masks is True, but {type(env).__name__} gives no mask. Give it {FROM_METHOD}(state), or "
                f"give the mask in {FROM_OBSERVATION}. Or leave action_masks out."
            )

    def reset(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        state, observation = self.env.reset(key)
        return state, self._observe(state, observation)

    def step(self, state: Tree, action: Tree, key: PRNGKeyArray) -> EnvStep:
        result = EnvStep(*self.env.step(state, action, key))
        return result._replace(observation=self._observe(result.state, result.observation))

    def _observe(self, state: Tree, observation: Tree) -> Tree:
        if not self.reading.action_masks:
            return observation
        given = observation[masks.KEY] if self._source == FROM_OBSERVATION else getattr(self.env, masks.METHOD)(state)
        mask = masks.in_one_row(self.action_space, given, jnp)
        return masks.join(observation, jnp.where((mask == 0) | (mask == 1), mask, _ODD_VALUE).astype(jnp.uint8))


def as_made(env: CompiledEnv) -> CompiledEnv:
    return env.env if isinstance(env, AdaptedEnv) else env


def reading_of(env: CompiledEnv) -> Reading:
    return env.reading if isinstance(env, AdaptedEnv) else Reading()


def offered_mask(env: CompiledEnv) -> str | None:
    return _mask_source(as_made(env))


def note_mask(action_space: Space, observations: Tree, episode: Array, length: Array) -> Array:
    """Returns a note for each environment, in the form of a misfit: 1 if its mask is empty or 2 if odd, and when."""
    mask = observations[masks.MASK]
    fault = jnp.where((mask == _ODD_VALUE).any(axis=1), 2, masks.allows_nothing(action_space, mask).any(axis=1))
    return jnp.stack([fault, episode, length], axis=1).astype(jnp.int32)


def check_mask_notes(notes: Any) -> None:
    """Waits for the notes, and raises if one tells of a fault."""
    if not isinstance(notes, tuple) and (notes := np.asarray(hosts.fetch(notes)))[:, 0].any():
        index = int(notes[:, 0].argmax())
        fault, episode, step = notes[index].tolist()
        raise masks.empty_error(index, episode, step) if fault == 1 else masks.values_error("another number")


def _mask_source(env: CompiledEnv) -> str | None:
    if masks.has_key(env.observation_space):
        return FROM_OBSERVATION
    return FROM_METHOD if callable(getattr(env, masks.METHOD, None)) else None
