"""A ready-made Gymnasium vector environment as a group, in any autoreset mode."""

from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from traxel.rl.batches import copy_observations, replace_rows, stack_observations, to_space_type
from traxel.rl.envs.group import EnvGroup, GroupStep, Mask, Seeds, identities_of
from traxel.rl.spaces import map_space


class VectorEnvs(EnvGroup):
    """Takes over the resets where the environment allows it, and otherwise follows its own.

    Gymnasium's Sync and Async environments obey a reset mask in every mode. Others, and wrappers around
    them, promise that only with autoreset disabled.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], is_owner: bool) -> None:
        self._env, self._is_owner = env, is_owner
        self.n_envs = env.num_envs
        self.identities = identities_of(getattr(env.unwrapped, "envs", [env]))
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._takes_seed_list = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        is_bare = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self.resets_itself = not is_bare and self._mode is not AutoresetMode.DISABLED
        self._latest: Any = None
        self._about_to_reset: Mask | None = None

    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        seed: Any = seeds.tolist() if self._takes_seed_list else int(seeds[mask][0])
        if mask.all():
            self._latest = self._copy(self._env.reset(seed=seed)[0])
            self._about_to_reset = None
        elif not self.resets_itself:
            self._latest = self._copy(self._env.reset(seed=seed, options={"reset_mask": mask.copy()})[0])
        elif self._mode is AutoresetMode.NEXT_STEP:
            self._about_to_reset = mask
        return map_space(lambda _, leaf: leaf[mask], self.observation_space, self._latest)

    def step(self, actions: npt.NDArray[Any]) -> GroupStep:
        observation, reward, terminated, truncated, info = self._env.step(to_space_type(self.action_space, actions))
        self._latest = observation = self._copy(observation)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        if self._mode is AutoresetMode.SAME_STEP and (done := terminated | truncated).any():
            finals = [info["final_obs"][index] for index in np.flatnonzero(done)]
            rows = stack_observations(self.observation_space, finals)
            observation = replace_rows(self.observation_space, observation, done, rows)
        is_reset, self._about_to_reset = self._about_to_reset, None
        return GroupStep(observation, np.array(reward, np.float64), terminated, truncated, is_reset)

    def close(self) -> None:
        if self._is_owner:
            self._env.close()

    def _copy(self, observations: Any) -> Any:
        return copy_observations(self.observation_space, observations)
