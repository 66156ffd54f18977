"""Keeps a group of host environments in episodes: seeds, resets, step caps and returns."""

import math
from typing import Any, NamedTuple

import numpy as np

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.batches import replace_rows
from traxel.rl.envs.host.group import EnvGroup, GroupStep, Mask
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.tracking import tallies
from traxel.seeds import derive_seed


class EndedEpisode(NamedTuple):
    """`tallies` is [column, 2], or None if there was nothing to read."""

    env_index: int
    raw_return: float
    length: int
    tallies: Any


class HostEpisodes:
    """The episode under way in each environment.

    Attributes:
      observation: What each policy sees next.
      episode: How many episodes each environment has begun before this one.
      episode_seed: What each was last reset with.
      length: Steps so far in each episode.
      raw_return: Reward so far in each episode.
      tallies: Of the keys of `log_info`, so far in each episode.
      first_statistics: Those of the normalizing wrappers just before each episode's reset, by environment.
      first_index: What messages call the first environment, since other hosts may have earlier ones.
    """

    def __init__(
        self, envs: EnvGroup, max_length: int | None, clip_rewards: bool, end_on_life_loss: bool = False
    ) -> None:
        self._end_on_life_loss = end_on_life_loss
        self.envs, self.first_index = envs, 0
        self._max_length, self._clip_rewards = max_length, clip_rewards

    def start(self, seed: int, first_episode: int) -> None:
        n_envs = self.envs.n_envs
        self.seed = seed
        self.episode = np.full(n_envs, first_episode, np.int64)
        self.episode_seed = np.array([derive_seed(seed, "episodes", i, first_episode) for i in range(n_envs)])
        self.length, self.raw_return = np.zeros(n_envs, np.int64), np.zeros(n_envs, np.float64)
        self.tallies = tallies.empty(self.envs.reading, n_envs)
        self.first_statistics: dict[int, Statistics] = self.envs.get_statistics()
        self.observation = self.envs.reset(np.ones(n_envs, bool), self.episode_seed)

    def step(self, actions: Any) -> tuple[GroupStep, list[EndedEpisode]]:
        """Returns the step as the learner should see it, and the episodes that it ended."""
        has_masks = self.envs.reading.action_masks
        if has_masks:
            self._check_masks()
        result = self.envs.step(actions)
        self.observation = result.observation
        if result.is_reset is None:
            self.length, self.raw_return = self.length + 1, self.raw_return + result.reward
        else:
            self.length += ~result.is_reset
            self.raw_return += result.reward * ~result.is_reset
        if self.tallies:
            self.tallies = tallies.add(self.envs.reading, self.tallies, result.extras)
        if self._max_length is not None:
            result = result._replace(truncated=result.truncated | (self.length >= self._max_length))
        if self._clip_rewards:
            # Clipping must not hide an infinite reward from the check for such.
            result = result._replace(reward=np.where(np.isinf(result.reward), result.reward, result.reward.clip(-1, 1)))
        done = result.terminated | result.truncated
        ended = []
        if indices := done.nonzero()[0].tolist():
            ended = self.as_if_ended(indices)
            if has_masks:
                flags = result.terminated, result.truncated
                self.observation = masks.at_episode_end(self.envs.action_space, result.observation, *flags)
                result = result._replace(observation=self.observation)
            self.restart(done)
        if self._end_on_life_loss:
            if result.lost_life is None:
                raise UsageError(
                    "end_on_life_loss needs an Atari id, or single environments that give info['lives']. Leave it out."
                )
            result = result._replace(terminated=result.terminated | result.lost_life)
        return result, ended

    def as_if_ended(self, indices: list[int]) -> list[EndedEpisode]:
        successes, columns = self.envs.successes(indices), [None] * len(indices)
        if self.tallies or not all(map(math.isnan, successes)):
            own = {name: tally[indices] for name, tally in self.tallies.items()}
            columns = tallies.in_columns(self.envs.reading, own, np.array(successes))
        return [
            EndedEpisode(i, self.raw_return[i], self.length[i], each) for i, each in zip(indices, columns, strict=True)
        ]

    def restart(self, mask: Mask) -> None:
        for index in mask.nonzero()[0].tolist():
            self.episode[index] += 1
            self.episode_seed[index] = derive_seed(self.seed, "episodes", index, int(self.episode[index]))
            self.length[index] = self.raw_return[index] = 0
        for tally in self.tallies.values():
            tally[mask] = 0
        if self.first_statistics and not self.envs.resets_itself:
            self.first_statistics |= of_masked(self.envs.get_statistics(), mask)
        rows = self.envs.reset(mask, self.episode_seed)
        if not self.envs.has_reset_steps or mask.all():  # Otherwise the final observation stays for a step.
            self.observation = replace_rows(self.envs.observation_space, self.observation, mask, rows)

    def _check_masks(self) -> None:
        if (is_empty := masks.allows_nothing(self.envs.action_space, self.observation[masks.MASK])).any():
            index = int(is_empty.any(axis=1).argmax())
            raise masks.empty_error(self.first_index + index, int(self.episode[index]), int(self.length[index]))


def of_masked(statistics: dict[int, Statistics], mask: Mask) -> dict[int, Statistics]:
    return {index: statistics[index] for index in mask.nonzero()[0].tolist() if index in statistics}
