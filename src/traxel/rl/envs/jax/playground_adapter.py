"""Runs MuJoCo Playground's environments as compiled ones."""

import math
from collections.abc import Mapping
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
from traxel.settings import checks

PREFIX = "mujoco_playground:"
# Warp keeps parts of the state for the whole batch, so one environment cannot be reset or saved apart.
_FIXED = {"impl": "jax", "vision": False}


def is_playground(env_id: str) -> bool:
    return env_id.startswith(PREFIX)


class PlaygroundEnv(CompiledEnv):
    """It wraps the raw environment. Playground's own wrappers drop the final observation, and reuse one start.

    Args:
      env_id: "mujoco_playground:" and a name of Playground's registry.
      **options: Fields of the environment's config. A nested one has dots in its name.
    """

    def __init__(self, env_id: str, **options: Any) -> None:
        registry = import_extra("mujoco_playground", "playground", f"The environment {env_id!r}").registry
        name = env_id.removeprefix(PREFIX)
        names = [
            each
            for suite in ("dm_control_suite", "locomotion", "manipulation")
            for each in getattr(registry, suite).ALL_ENVS
        ]
        if name not in names:
            raise UsageError(f"MuJoCo Playground has no environment {name!r}.{suggest(name, names)}")
        for key, value in _FIXED.items():
            if options.get(key, value) != value:
                raise UsageError(f"Traxel runs Playground with {key}={value!r} alone. Leave {key} out of env_kwargs.")
        config = registry.get_default_config(name).lock()
        try:
            config.update_from_flattened_dict(options | {key: x for key, x in _FIXED.items() if key in config})
            self._env = registry.load(name, config)
        except (LookupError, TypeError, ValueError) as error:
            fail_to_make(repr(env_id), error, "Check env_kwargs.", options)
        self._n_repeats = checks.check_count("action_repeat", config.action_repeat)
        self.max_episode_steps = math.ceil(config.episode_length / self._n_repeats)
        self.observation_space = _space_of(jax.eval_shape(self.reset, jax.random.key(0))[1])
        self.action_space = spaces.Box(-1, 1, (self._env.action_size,))

    def reset(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        with jax.numpy_rank_promotion("allow"):
            state = self._env.reset(key)
        return state, _for_the_policy(state.obs)

    def step(self, state: Tree, action: Array, key: PRNGKeyArray) -> EnvStep:
        def repeat(before: Tree, _: None) -> tuple[Tree, Tree]:
            with jax.numpy_rank_promotion("allow"):
                after = self._env.step(before, action)
            return after, (after.reward, after.done.astype(bool))

        state, (rewards, ends) = jax.lax.scan(repeat, state, length=self._n_repeats)
        is_in_episode = jnp.cumsum(ends) == ends
        return EnvStep(
            state, _for_the_policy(state.obs), rewards.sum(where=is_in_episode), ends.any(), info=state.metrics
        )


def _for_the_policy(observation: Tree) -> Tree:
    """A robot's privileged state is for a critic: the real robot could not sense it."""
    return (
        observation["state"] if isinstance(observation, Mapping) and "privileged_state" in observation else observation
    )


def _space_of(observation: Tree) -> spaces.Space[Any]:
    if isinstance(observation, Mapping):
        return spaces.Dict({name: _space_of(part) for name, part in observation.items()})
    return spaces.Box(-np.inf, np.inf, observation.shape)
