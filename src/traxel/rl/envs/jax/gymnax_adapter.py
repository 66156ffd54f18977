"""Runs gymnax's environments, such as MinAtar's games, as compiled ones."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError, import_extra, suggest
from traxel.models.model import Tree
from traxel.rl.envs.arguments import fail_to_make
from traxel.rl.envs.jax.compiled import CompiledEnv, EnvStep

_PREFIX = "gymnax:"
_TIME_LIMIT = "max_steps_in_episode"


def is_gymnax(env_id: str) -> bool:
    return env_id.startswith(_PREFIX) or env_id.endswith("-MinAtar")


class GymnaxEnv(CompiledEnv):
    """It uses gymnax's own functions that never reset, and takes the time limit from them, so that it bootstraps.

    Args:
      env_id: A gymnax id, with or without "gymnax:" before it.
      **options: Fields of the environment's parameters, and arguments of its class.
    """

    def __init__(self, env_id: str, **options: Any) -> None:
        gymnax, name = import_extra("gymnax", "gymnax", f"The environment {env_id!r}"), env_id.removeprefix(_PREFIX)
        if name not in gymnax.registered_envs:
            raise UsageError(f"gymnax has no environment {name!r}.{suggest(name, gymnax.registered_envs)}")
        try:
            fields = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
            self._env, parameters = gymnax.make(name, **{key: x for key, x in options.items() if key not in fields})
        except (TypeError, ValueError, NotImplementedError) as error:
            fail_to_make(repr(env_id), error, "Check env_kwargs.", options)
        self._parameters = parameters.replace(**{key: x for key, x in options.items() if key in fields})
        self.declared_limit = int(getattr(self._parameters, _TIME_LIMIT))
        # Some environments' rules or observations depend on the limit. Only MinAtar's and classic control's do not.
        if name.endswith("-MinAtar") or "classic_control" in type(self._env).__module__:
            self.max_episode_steps = self.declared_limit
            self._parameters = self._parameters.replace(**{_TIME_LIMIT: np.iinfo(np.int32).max})
        self.observation_space = _as_gymnasium(self._env.observation_space(self._parameters))
        self.action_space = _as_gymnasium(self._env.action_space(self._parameters))

    def reset(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        with jax.numpy_rank_promotion("allow"):
            observation, state = self._env.reset_env(key, self._parameters)
            # gymnax lets the types of a state drift in its first step. They must be the same throughout.
            action = jnp.zeros(self.action_space.shape or (), jax.dtypes.canonicalize_dtype(self.action_space.dtype))
            later = jax.eval_shape(lambda: self.step(state, action, key).state)
        return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, later), observation

    def step(self, state: Tree, action: Array, key: PRNGKeyArray) -> EnvStep:
        with jax.numpy_rank_promotion("allow"):
            observation, state, reward, done, info = self._env.step_env(key, state, action, self._parameters)
        return EnvStep(state, observation, reward, done, info=info)


def _as_gymnasium(space: Any) -> spaces.Space[Any]:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        low, high = (np.broadcast_to(np.float32(bound), space.shape) for bound in (space.low, space.high))
        return spaces.Box(low, high)
    raise UsageError(f"gymnax's {type(space).__name__} space is not supported; Discrete and Box are.")
