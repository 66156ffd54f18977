"""Goal environments, as Gymnasium-Robotics defines them: their spaces, and their reward for any goal."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array

from traxel.errors import UsageError, summarize
from traxel.models.model import Tree
from traxel.rl.batches import blank_observations
from traxel.rl.envs.host import wrappers
from traxel.rl.envs.host.group import LocalEnvs
from traxel.rl.envs.host.vector import VectorEnvs
from traxel.rl.envs.jax import adapted
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.replay.hindsight import ACHIEVED, DESIRED
from traxel.rl.spaces import Space

_METHOD = "compute_reward"
_PROBE_SIZES = (2, 3)  # One of them differs from a goal's length, so a sum over the wrong axis shows.


def check_goal_space(space: Space) -> None:
    if not isinstance(space, spaces.Dict) or not {ACHIEVED, DESIRED} <= space.keys():
        raise UsageError(
            f"hindsight needs observations that are a Dict with {ACHIEVED!r} and {DESIRED!r}, and these are {space}. "
            "Add the two keys, or leave hindsight out."
        )
    achieved, desired = (jax.tree.map(np.shape, blank_observations(space[key], 1)) for key in (ACHIEVED, DESIRED))
    if achieved != desired:
        raise UsageError(
            f"hindsight puts the {ACHIEVED} in place of the {DESIRED}, but one is {space[ACHIEVED]} and the other "
            f"{space[DESIRED]}. Give them one shape."
        )


class GoalReward:
    """An environment's `compute_reward(achieved_goal, desired_goal, info)`, as a traceable function of two batches.

    It asks an environment of its own where one can be made, since those that collect may be busy or in other processes.
    """

    def __init__(
        self, env: Any, settings: EnvSettings, space: Any, resources: contextlib.ExitStack, clips_rewards: bool
    ) -> None:
        check_goal_space(space)
        if env is None:
            raise UsageError(f"hindsight needs an environment's {_METHOD}, and a dataset has none. Give both.")
        opened = open_env(env, dataclasses.replace(settings, n_envs=None, n_workers=0), default_n_envs=1)
        self._is_compiled, self._clips_rewards = isinstance(opened, CompiledEnv), clips_rewards
        if isinstance(opened, CompiledEnv):
            layers = [adapted.as_made(opened)]
        else:
            resources.callback(opened.close)
            assert isinstance(opened, LocalEnvs | VectorEnvs)
            layers = wrappers.layers_of(opened.first if isinstance(opened, LocalEnvs) else opened.single_env(resources))
        owner = next((layer for layer in layers if hasattr(layer, _METHOD)), None)
        if owner is None:
            raise UsageError(
                f"hindsight needs the reward for other goals. Give {type(layers[-1]).__name__} a method "
                f"{_METHOD}(achieved_goal, desired_goal, info), or leave hindsight out."
            )
        self._method, self._name = getattr(owner, _METHOD), f"{type(owner).__name__}.{_METHOD}"
        for n in _PROBE_SIZES:
            self.on_host(blank_observations(space[ACHIEVED], n), blank_observations(space[DESIRED], n))

    def __call__(self, achieved: Tree, desired: Tree) -> Array:
        if self._is_compiled:
            return jnp.asarray(self._rewards(achieved, desired, jnp))
        shape = jax.ShapeDtypeStruct((len(jax.tree.leaves(achieved)[0]),), jnp.float32)
        rewards: Array = jax.pure_callback(self.on_host, shape, achieved, desired, vmap_method="sequential")
        return rewards

    def on_host(self, achieved: Tree, desired: Tree) -> Any:
        """The method gets copies, which it may change."""
        achieved, desired = jax.tree.map(np.array, (achieved, desired))
        return np.asarray(self._rewards(achieved, desired, np))

    def _rewards(self, achieved: Tree, desired: Tree, xp: Any) -> Any:
        n = len(jax.tree.leaves(achieved)[0])
        try:
            if self._is_compiled:
                given = jax.vmap(lambda *goals: self._method(*goals, {}))(achieved, desired)
            else:
                given = self._method(achieved, desired, np.array([{} for _ in range(n)]))
            rewards = xp.asarray(given, np.float32)
        except Exception as error:
            raise UsageError(f"{self._name} fails ({summarize(error)}). {self._advice}") from error
        if rewards.shape not in ((n,), (n, 1)):
            raise UsageError(f"{self._name} gives the shape {rewards.shape} for {n} goals. {self._advice}")
        return rewards.reshape(n).clip(-1, 1) if self._clips_rewards else rewards.reshape(n)

    @property
    def _advice(self) -> str:
        takes = "one pair of goals" if self._is_compiled else "batches of goals, [batch, ...], as with axis=-1,"
        return f"For hindsight it must take {takes} and give a reward for each pair. Its info is empty."
