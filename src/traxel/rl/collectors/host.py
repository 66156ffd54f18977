"""Collection and evaluation in environments that run on the host."""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.batches import check_choices, finite_rows
from traxel.rl.collectors import host_calls, host_resume
from traxel.rl.collectors.backlog import Backlog
from traxel.rl.collectors.collector import (
    CollectionSettings,
    Collector,
    Episodes,
    Evaluator,
    calls_lost_error,
    next_episode,
    of_first_host,
)
from traxel.rl.collectors.host_actor import HostActor
from traxel.rl.collectors.host_calls import CallHistory
from traxel.rl.collectors.host_episodes import EndedEpisode, HostEpisodes
from traxel.rl.envs import calls
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.host.wrappers import Statistics, pooled
from traxel.rl.envs.jax import parameters
from traxel.rl.spaces import Space
from traxel.rl.tracking import tallies
from traxel.rl.tracking.metrics import COLLECTION_SECONDS, WAITING_SECONDS
from traxel.rl.types import Actor, EpisodeTotals, Rollout
from traxel.seeds import derive_seed
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import NamedArrays, from_named, to_named, under
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner
from traxel.trainer.tracking.timing import working_seconds

_NOISE_STEPS = 256  # Noise is drawn for at least this many steps at once.
# Chance leaves an environment a few dozen steps ahead. Only one whose episodes are always longer gets this far.
MAX_STEPS_AHEAD = 1000


class HostCollector(Collector):
    """Steps the environments in Python, and leaves learning to a compiled call.

    That call returns before its work is done. So in `async_mode`, acting with the weights from before it is all
    that it takes for the two to overlap.

    Where a reset takes a step, some environments play more transitions than a round holds, and those wait for the
    next. A learner that `is_on_policy` has changed the policy by then, so for it they are dropped. Or the
    collector `keeps_reset_steps` in the rollout, marked as not valid, and then all columns are equally long.
    """

    def __init__(
        self,
        envs: EnvGroup,
        actor: Actor,
        devices: Devices,
        shape: tuple[int, int],
        settings: CollectionSettings,
        is_on_policy: bool,
        keeps_reset_steps: bool,
    ) -> None:
        super().__init__(devices, shape)
        if envs.resets_itself and settings.max_timestep:
            raise UsageError(
                "max_timestep cannot cut the episodes of a vector environment that resets itself. "
                "Give it a time limit of its own, or pass an id or a function that makes one environment."
            )
        if envs.has_reset_steps and is_on_policy and settings.trajectory_dump_dir:
            raise UsageError(
                "trajectory_dump_dir would get broken episodes, from an on-policy trainer on a vector environment "
                "whose resets take a step. Pass an id or a function that makes one environment."
            )
        self._n_steps, self._n_envs = shape
        self._backlog = Backlog(self._n_envs, 0 if is_on_policy else MAX_STEPS_AHEAD)
        self._keeps_reset_steps = keeps_reset_steps
        self._knows_first_carry = is_on_policy or not envs.has_reset_steps
        self._initial_statistics = envs.get_statistics()
        self._is_async = settings.async_mode
        self._previous: NamedArrays = {}
        self._no_info = np.zeros(3 * len(envs.reading.reductions), np.float32)
        self._timings: dict[str, float] = collections.defaultdict(float)
        self._episodes = HostEpisodes(envs, settings.max_timestep, settings.clip_rewards, settings.end_on_life_loss)
        self._episodes.first_index = devices.own_rows(envs.n_envs * devices.n_hosts).start
        self._log = host_resume.ActionLog(envs.action_space, 0 if envs.resets_itself else settings.max_resume_steps)
        self._calls, self._has_resume_states, self._has_started = CallHistory({}), envs.has_resume_states(), False
        self._actor = HostActor(actor, envs, devices, self._n_steps * math.ceil(_NOISE_STEPS / self._n_steps))

    def start(self, seed: int, first_episode: int = 0, statistics: Statistics | None = None) -> None:
        self._start(seed, first_episode, statistics, {})

    def restart(self, seed: int, saved: NamedArrays, statistics: Statistics | None = None) -> None:
        if parameters.are_saved(saved):
            raise calls_lost_error()
        self._start(seed, next_episode(saved), statistics, of_first_host(saved))

    def resume(self, seed: int, saved: NamedArrays) -> str | None:
        self._go_back(seed, saved)
        self._previous = under("previous", saved) if self._is_async else {}
        restarted, reason = host_resume.restore(self._episodes, self._log, self._calls, seed, saved)
        self._actor.set_carry(from_named({"carry": self._actor.carry}, saved)["carry"])
        self._actor.forget(restarted)
        return reason

    def state(self) -> Tree:
        states = self._episodes.envs.get_resume_states() if self._has_resume_states else {}
        own = {"carry": self._actor.carry, "previous": self._previous}
        return host_resume.snapshot(self._episodes, self._log, states) | self._calls.state() | own

    def first_observations(self, seed: int, n: int) -> Tree:
        batches, self._has_started = [], True
        for episode in range(math.ceil(n / self._n_envs)):
            self._episodes.start(derive_seed(seed, "first observations"), episode)
            batches.append(self._episodes.observation)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:n], *batches)

    def call_envs(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        call = calls.new_call(name, args, kwargs)
        outcomes = self._episodes.envs.call(call)
        if logged := calls.to_log(call, outcomes):
            self._calls.add(logged)
        return calls.answers_of(call, outcomes)

    def collect(self, learner: Learner, epoch: int, round_index: int, clock: Clock) -> tuple[Rollout, EpisodeTotals]:
        if not round_index:
            self._actor.start_collecting(self.seed, epoch, clock)
        network, now = (learner.weights, learner.model_state), working_seconds()
        if not self._is_async:
            self._actor.take_weights(*network)
        elif not round_index:
            self._acting = from_named(network, self._previous or to_named(network))
            self._actor.take_weights(*self._acting)
        first_carry = self._actor.carry if self._knows_first_carry else ()
        now = self._time(WAITING_SECONDS.tag, now)
        rollout, ended = self._collect()
        now = self._time(COLLECTION_SECONDS.tag, now)
        if self._is_async:
            if not round_index:
                # The last epoch's update has run meanwhile, and this one's is about to reuse its memory.
                self._previous = to_named(network)
                self._time(WAITING_SECONDS.tag, now)
            rollout = rollout._replace(collected_by=self._acting)
        totals = EpisodeTotals(
            np.int32(len(ended)),
            np.float32(sum(episode.raw_return for episode in ended)),
            np.int32(sum(episode.length for episode in ended)),
            self._info_totals(ended),
        )
        return rollout._replace(carry=jax.tree.map(np.asarray, first_carry)), totals

    def offered_mask(self) -> str | None:
        return self._episodes.envs.offered_mask()

    def statistics(self) -> Statistics:
        return pooled(self._episodes.envs.get_statistics().values()) if self._initial_statistics else {}

    def take_timings(self) -> dict[str, float]:
        timings, self._timings = self._timings, collections.defaultdict(float)
        return timings

    def _start(self, seed: int, first_episode: int, statistics: Statistics | None, saved: NamedArrays) -> None:
        self._go_back(seed, saved)
        if self._calls:
            self._episodes.start(seed, first_episode)  # The calls were made on environments in play.
            self._calls.repeat_all(self._episodes.envs)
            self._calls.end_episodes()
        self._episodes.envs.set_statistics(
            {index: initial | (statistics or {}) for index, initial in self._initial_statistics.items()}
        )
        self._episodes.start(seed, first_episode)
        self._log.rows = []
        self._previous = {}
        self._actor.forget(np.ones(self._n_envs, bool))

    def _go_back(self, seed: int, saved: NamedArrays) -> None:
        """Rids the environments of what they have been told and have come to remember, and reads the saved calls."""
        envs = self._episodes.envs
        must_be_new = bool(self._calls) or (host_calls.are_saved(saved) and envs.was_called())
        if (must_be_new or (self._has_resume_states and self._has_started)) and not envs.remake() and must_be_new:
            raise UsageError(
                "call_envs may have changed this ready-made environment, and no new one can be made to go back with. "
                "Make a new trainer with a new environment, or pass a function that makes one."
            )
        self.seed, self._calls, self._has_started = seed, CallHistory(saved), True
        self._backlog.clear()

    def _info_totals(self, ended: list[EndedEpisode]) -> Any:
        columns = [episode.tallies for episode in ended if episode.tallies is not None]
        return (
            tallies.totals(self._episodes.envs.reading, np.array(columns)).astype(np.float32)
            if columns
            else self._no_info
        )

    def _time(self, tag: str, start_time: float) -> float:
        now = working_seconds()
        self._timings[tag] += now - start_time
        return now

    def _collect(self) -> tuple[Rollout, list[EndedEpisode]]:
        steps: list[tuple[Any, ...]] = []
        ended: list[EndedEpisode] = []
        extras: list[Any] = []
        resets: dict[int, Any] = {}
        n_due, n_steps = self._n_steps - self._backlog.lengths, self._n_steps
        # A step on which an environment only resets is no transition, so more are taken to make up.
        while len(steps) < n_steps:
            observation = self._episodes.observation
            sample, actions = self._actor.act(observation)
            result, newly_ended = self._episodes.step(actions)
            self._actor.forget_after(result)
            if result.is_reset is not None:
                resets[len(steps)] = result.is_reset
                if not self._keeps_reset_steps:
                    n_due += result.is_reset
                    n_steps = int(n_due.max())
            self._log.rows.append(actions)
            ended += newly_ended
            extras.append(result.extras)
            steps.append((observation, sample, result.reward, result.terminated, result.truncated, result.observation))
        n_replayable = self._log.trim(self._episodes.length)
        if self._calls.recent:
            self._calls.advance(len(steps), n_replayable)
        rollout = Rollout(*(_stack(column) for column in zip(*steps, strict=True)))
        for observations in rollout.observation, rollout.next_observation:
            _check_choices(self._episodes.envs.observation_space, observations)
        rollout = rollout._replace(reward=rollout.reward.astype(np.float32))
        if self._episodes.tallies:
            rollout = rollout._replace(extras=jax.tree.map(lambda *values: np.array(values, np.float32), *extras))
        if not self._episodes.envs.has_reset_steps:
            return rollout, ended
        is_transition = np.ones(rollout.reward.shape, bool)
        for time_index, is_reset in resets.items():
            is_transition[time_index] = ~is_reset
        if self._keeps_reset_steps:
            reward, terminated = rollout.reward * is_transition, rollout.terminated | ~is_transition
            return rollout._replace(reward=reward, terminated=terminated, valid=is_transition), ended
        self._backlog.add(rollout, is_transition)
        return self._backlog.take(self._n_steps), ended


class HostEvaluator(Evaluator):
    """Plays in rounds: each environment's first episode counts, until there are enough."""

    def __init__(
        self,
        envs: EnvGroup,
        actor: Actor,
        devices: Devices,
        n_episodes: int,
        step_cap: int | None,
        clip_rewards: bool,
    ) -> None:
        self._n_episodes, self._step_cap = n_episodes, step_cap
        self._episodes = HostEpisodes(envs, None, clip_rewards)
        self._actor = HostActor(actor, envs, devices, _NOISE_STEPS)

    def play(self, learner: Learner, seed: int, temperature: float) -> Episodes:
        n_envs = self._episodes.envs.n_envs
        rounds = []
        self._actor.take_weights(learner.weights, learner.model_state)
        for n_played in range(0, self._n_episodes, n_envs):
            self._episodes.start(derive_seed(seed, "evaluation", n_played), 0)
            self._actor.start_playing(seed, n_played, temperature)
            self._actor.forget(np.ones(n_envs, bool))
            rounds.append(self._play_round(min(n_envs, self._n_episodes - n_played)))
        return Episodes(*map(np.concatenate, zip(*rounds, strict=True)))

    def _play_round(self, n_wanted: int) -> Episodes:
        space, is_running = self._episodes.envs.observation_space, np.ones(n_wanted, bool)
        columns = np.zeros((n_wanted, len(self._episodes.envs.reading.reductions), 2))
        played = Episodes(np.zeros(n_wanted), np.zeros(n_wanted), np.zeros(n_wanted, np.int64), is_running, columns)
        _check_choices(space, self._episodes.observation)
        for _ in itertools.islice(itertools.count(), self._step_cap):
            observation = self._episodes.observation
            self._episodes.raw_return[~finite_rows(space, observation)] = np.nan
            result, ended = self._episodes.step(self._actor.act(observation)[1])
            _check_choices(space, result.observation)
            self._actor.forget_after(result)
            played.processed_return[is_running] += result.reward[:n_wanted][is_running]
            played.length[is_running] += 1
            for episode in ended:
                if episode.env_index < n_wanted and is_running[episode.env_index]:
                    _note(played, episode)
                    is_running[episode.env_index] = False
            if not is_running.any():
                break
        for episode in self._episodes.as_if_ended(is_running.nonzero()[0].tolist()):
            _note(played, episode)
        return played


def _note(played: Episodes, episode: EndedEpisode) -> None:
    played.raw_return[episode.env_index] = episode.raw_return
    if episode.tallies is not None:
        played.tallies[episode.env_index] = episode.tallies


def _check_choices(space: Space, observations: Tree) -> None:
    check_choices(masks.unmasked_space(space), masks.split(space, observations)[0])


def _stack(column: tuple[Tree, ...]) -> Tree:
    if isinstance(column[0], np.ndarray):
        return np.array(column)
    return jax.tree.map(lambda *leaves: np.array(leaves), *column)
