"""Brings host environments back to mid-episode, by playing each episode's seed and actions again.

Pickling an environment is silently wrong for MuJoCo, Box2D and Atari. Replay suits them all. The statistics of
normalizing wrappers outlive episodes, so they are saved as they were when each episode began, and as they are now.
What `call_envs` told the environments is told again, each call at its step. One that saves its own state is handed
that, and is not replayed unless a wrapper round it needs to be.
"""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from traxel.models.names import names_of
from traxel.rl import masks
from traxel.rl.batches import replace_rows
from traxel.rl.collectors.collector import next_episode
from traxel.rl.collectors.host_calls import CallHistory
from traxel.rl.collectors.host_episodes import HostEpisodes, of_masked
from traxel.rl.envs import plain_data
from traxel.rl.envs.calls import Call
from traxel.rl.envs.host.group import WHOLE_GROUP, Mask
from traxel.rl.envs.host.resume_state import GETTER, SETTER, ResumeState
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.spaces import Space, map_space
from traxel.rl.tracking import tallies
from traxel.trainer.named_arrays import NamedArrays, from_named, mismatches, under

_COUNTERS = ("episode", "episode_seed", "length", "raw_return")
_ACTIONS, _STATES = "actions", "resume_states"
_MISFIT = "the environment or its wrappers are not those whose state was saved"


class ActionLog:
    """The latest actions of every environment, as far back as the longest episode that can be replayed."""

    def __init__(self, space: Space, max_length: int) -> None:
        self._space, self._max_length = space, max_length
        self.rows: list[Any] = []

    def state(self) -> Any:
        """Returns [time, env, ...]: one array, or one for each part of a Dict or Tuple."""
        return map_space(lambda _, *rows: np.array(rows), self._space, *self.rows) if self.rows else np.array([])

    def restore(self, saved: NamedArrays) -> None:
        if _ACTIONS in saved:
            self.rows = list(saved[_ACTIONS])
            return
        form = map_space(lambda _: 0, self._space)
        parts, structure = [saved[name] for name in names_of({_ACTIONS: form})], jax.tree.structure(form)
        self.rows = [jax.tree.unflatten(structure, row) for row in zip(*parts, strict=True)]

    def trim(self, lengths: npt.NDArray[np.int64]) -> int:
        """Returns the length of that episode."""
        n_needed = int(lengths[lengths <= self._max_length].max(initial=0))
        del self.rows[: max(len(self.rows) - n_needed, 0)]
        return n_needed


def snapshot(episodes: HostEpisodes, log: ActionLog, states: Mapping[int, ResumeState]) -> dict[str, Any]:
    counters = {name: getattr(episodes, name) for name in _COUNTERS} | {tallies.FIELD: episodes.tallies}
    statistics = {"statistics": episodes.envs.get_statistics(), "first_statistics": episodes.first_statistics}
    played = {"observation": episodes.observation, _ACTIONS: np.array([]) if _are_whole(states) else log.state()}
    if states:
        played[_STATES] = plain_data.to_array({index: tuple(state) for index, state in states.items()})
    return counters | played | (statistics if episodes.first_statistics else {})


def restore(
    episodes: HostEpisodes, log: ActionLog, calls: CallHistory, seed: int, saved: NamedArrays
) -> tuple[Mask, str | None]:
    """Returns which environments had to begin a new episode instead, and why."""
    envs, statistics = episodes.envs, _saved_statistics("statistics", saved)
    states = {i: ResumeState(*x) for i, x in plain_data.from_array(saved[_STATES]).items()} if _STATES in saved else {}
    envs.set_statistics(statistics)
    episodes.start(seed, next_episode(saved))
    log.rows = []
    template = {"observation": episodes.observation}
    stored = {name: array for name, array in saved.items() if name.partition("/")[0] == "observation"}
    has_other_wrappers = _names(statistics) != _names(episodes.first_statistics)
    everywhere = np.ones(envs.n_envs, bool)
    obstacles = {
        "the vector environment resets itself, so it cannot be replayed": envs.resets_itself,
        "the observations have another form now": mismatches(template, stored),
        "the normalizing wrappers are not those whose statistics were saved": has_other_wrappers,
        "a wrapper's statistics mix all the environments, so they cannot be replayed": WHOLE_GROUP in statistics,
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        if calls or states:
            calls.repeat_all(envs)
            calls.end_episodes()
            _hand_over(episodes, states)
            envs.set_statistics(statistics)
            episodes.start(seed, next_episode(saved))
        return everywhere, reason

    episodes.first_statistics = _saved_statistics("first_statistics", saved)
    for name in _COUNTERS:
        setattr(episodes, name, saved[name].copy())
    episodes.tallies = tallies.restored(episodes.tallies, saved, episodes.length)
    observation = from_named(template, stored)["observation"]
    if _are_whole(states):
        calls.repeat_all(envs)
        envs.reset(everywhere, episodes.episode_seed)
        episodes.observation, failed = observation, ~everywhere
    else:
        log.restore(saved)
        failed, reason = _replay_and_check(episodes, log.rows, calls, observation)
        if reason and states:
            gap = next(state.gap for state in states.values() if state.gap)
            reason += f". It would need no replay if {gap} had {GETTER} and {SETTER}"
    if not _hand_over(episodes, states):
        failed, reason = everywhere, _MISFIT
    envs.set_statistics(statistics)
    if reason and calls.recent:
        # A call cannot lie before one environment's reset and after another's of the same step.
        failed = everywhere
        calls.end_episodes()
    if reason:
        episodes.restart(failed)
    return failed, reason


def _are_whole(states: Mapping[int, ResumeState]) -> bool:
    return bool(states) and not any(state.gap for state in states.values())


def _hand_over(episodes: HostEpisodes, states: Mapping[int, ResumeState]) -> bool:
    """Returns whether the states fit."""
    return not states or episodes.envs.set_resume_states(states)


def _replay_and_check(
    episodes: HostEpisodes, actions: list[Any], calls: CallHistory, expected: Any
) -> tuple[Mask, str | None]:
    calls.repeat_earlier(episodes.envs)
    calls_by_age = collections.defaultdict(list)
    for age, call in calls.recent:
        calls_by_age[age].append(call)
    if before := [call for age, call in calls.recent if age > len(actions)]:
        episodes.envs.repeat_calls(before)
    is_too_long = episodes.length > len(actions)
    differs = _replay(episodes, actions, calls_by_age, expected) & ~is_too_long
    if differs.any():
        return is_too_long | differs, (
            f"environment {differs.argmax()} gave other results for the same seed and actions. Draw its random "
            "numbers from the seed that `reset` is given, or try new_env_per_episode=True"
        )
    if is_too_long.any():
        return is_too_long, f"the episode in environment {is_too_long.argmax()} is longer than max_resume_steps"
    return is_too_long, None


def _saved_statistics(name: str, saved: NamedArrays) -> dict[int, Statistics]:
    arrays = under(name, saved)
    return {int(index): under(index, arrays) for index in {name.partition("/")[0] for name in arrays}}


def _names(statistics: dict[int, Statistics]) -> dict[int, set[str]]:
    return {index: set(each) for index, each in statistics.items()}


def _replay(episodes: HostEpisodes, actions: list[Any], calls_by_age: Mapping[int, list[Call]], expected: Any) -> Mask:
    """Steps all environments together, each reset just in time for its own episode to end up last.

    Until then it takes the actions of earlier episodes, as far as its mask allows them.
    Returns where the final observation or the return is not the saved one, or an action of its own was forbidden.
    """
    envs = episodes.envs
    returns, has_strayed = np.zeros(envs.n_envs), np.zeros(envs.n_envs, bool)
    observation, done = episodes.observation, np.zeros(envs.n_envs, bool)
    for n_left in range(len(actions), -1, -1):
        if (to_reset := done | (episodes.length == n_left)).any():
            if episodes.first_statistics:
                envs.set_statistics(of_masked(episodes.first_statistics, to_reset))
            rows = envs.reset(to_reset, episodes.episode_seed)
            observation = replace_rows(envs.observation_space, observation, to_reset, rows)
            returns[to_reset] = 0
        if n_left in calls_by_age:
            envs.repeat_calls(calls_by_age[n_left])
        if n_left:
            taken, is_own = actions[-n_left], episodes.length >= n_left
            if envs.reading.action_masks:
                taken = masks.made_allowed(envs.action_space, taken, observation[masks.MASK])
                has_strayed |= is_own & (taken != actions[-n_left]).reshape(envs.n_envs, -1).any(axis=1)
            observation, reward, terminated, truncated, *_ = envs.step(taken)
            returns += reward
            done = terminated | truncated
            has_strayed |= done & is_own
    episodes.observation = observation
    leaves = jax.tree.leaves(jax.tree.map(np.not_equal, observation, expected))
    is_changed = np.any([leaf.reshape(envs.n_envs, -1).any(axis=1) for leaf in leaves], axis=0)
    return is_changed | has_strayed | (returns != episodes.raw_return)
