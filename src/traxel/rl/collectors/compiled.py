"""Collection and evaluation in compiled environments, each as one program."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel._xla.options import run_once_options, small_network_options
from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.batches import finite_rows
from traxel.rl.collectors import host_calls
from traxel.rl.collectors.collector import (
    CollectionSettings,
    Collector,
    Consume,
    Episodes,
    Evaluator,
    RunEpoch,
    calls_lost_error,
    next_episode,
    of_first_host,
    round_keys,
)
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.envs.jax import adapted, misfits, parameters
from traxel.rl.envs.jax.compiled import CompiledEnv, reset_batch, step_batch
from traxel.rl.envs.jax.parameters import Parameters
from traxel.rl.envs.reading import SUCCESS
from traxel.rl.quick_random import neighbouring_key
from traxel.rl.spaces import Space
from traxel.rl.tracking import tallies
from traxel.rl.types import Actor, EpisodeTotals, Rollout, in_a_row, select_rows
from traxel.seeds import KeyData, derive_key
from traxel.trainer.distributed.compiled import Compiled
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.named_arrays import NamedArrays, from_named, mismatches
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner

_LONGEST_EPISODE = np.iinfo(np.int32).max


class Faults(NamedTuple):
    """Each environment's first observation outside the space, and its first mask that nothing can be chosen by."""

    observation: Tree
    mask: Tree

    def check(self, observation_space: Space) -> None:
        misfits.check(observation_space, self.observation)
        adapted.check_mask_notes(self.mask)


class Play(NamedTuple):
    """A batch of environments in mid-episode."""

    env_state: Tree
    observation: Tree
    carry: Tree
    episode: Array
    length: Array
    raw_return: Array
    faults: Tree
    tallies: Tree

    @property
    def split_fields(self) -> tuple[str, ...]:
        return self._fields


class Player:
    """The pure functions that collection and evaluation share. `step_cap` may be traced."""

    def __init__(
        self, env: CompiledEnv, actor: Actor, n_envs: int, step_cap: int | Array | None, clip_rewards: bool
    ) -> None:
        self._env, self._actor, self._n_envs, self._clip_rewards = env, actor, n_envs, clip_rewards
        self._reading, self._has_masks = adapted.reading_of(env), masks.is_masked(env.observation_space)
        limit = min(int(env.max_episode_steps or _LONGEST_EPISODE), _LONGEST_EPISODE)
        self._max_length = (
            jnp.minimum(step_cap, limit) if isinstance(step_cap, Array) else min(step_cap or limit, limit)
        )

    def with_parameters(self, values: Parameters) -> "Player":
        if not values:
            return self
        env = parameters.with_parameters(self._env, values)
        return Player(env, self._actor, self._n_envs, self._max_length, self._clip_rewards)

    def begin(self, key: PRNGKeyArray, episode: Array) -> Play:
        keys = jax.vmap(neighbouring_key, (None, 0, 0))(key, jnp.arange(self._n_envs), episode)
        env_state, observation, misfit = reset_batch(self._env, keys)
        length, raw_return = jnp.zeros(self._n_envs, jnp.int32), jnp.zeros(self._n_envs, jnp.float32)
        faults = Faults(misfit, jnp.zeros((self._n_envs, 3), jnp.int32) if self._has_masks else ())
        carry, tallied = self._actor.initial_carry(self._n_envs), tallies.empty(self._reading, self._n_envs, jnp)
        return Play(env_state, observation, carry, episode, length, raw_return, faults, tallied)

    def step(self, learner: Learner, play: Play, noise: Array, key: PRNGKeyArray) -> tuple[Play, Rollout, Tree]:
        """Takes one step and resets nothing. The rollout has no time axis.

        Also returns the tallies' columns, or `()` if there is nothing to read.
        """
        action, carry = self._actor.act(learner.weights, learner.model_state, play.carry, play.observation, noise)
        keys, reading = jax.random.split(key, self._n_envs), self._reading
        result, misfit = step_batch(self._env, play.env_state, action.in_space, keys, reading.log_info)
        length = play.length + 1
        # Clipping must not hide an infinite reward from the check for such.
        clipped = jnp.where(jnp.isinf(result.reward), result.reward, jnp.clip(result.reward, -1, 1))
        flags = result.terminated, result.truncated | (length >= self._max_length)
        observation = result.observation
        mask_note: Tree = ()
        if self._has_masks:
            mask_note = adapted.note_mask(self._env.action_space, play.observation, play.episode, play.length)
            observation = masks.at_episode_end(self._env.action_space, observation, *flags)
        reward = clipped if self._clip_rewards else result.reward
        info = result.info or {}
        extras = {key: info[key] for key in reading.log_info} or ()
        transition = Rollout(play.observation, action.sample, reward, *flags, observation, extras=extras)
        raw_return, faults = play.raw_return + result.reward, misfits.earlier(play.faults, Faults(misfit, mask_note))
        tallied = tallies.add(reading, play.tallies, info)
        columns = (
            tallies.in_columns(reading, tallied, info.get(SUCCESS, jnp.full(self._n_envs, jnp.nan))) if info else ()
        )
        return (
            Play(result.state, observation, carry, play.episode, length, raw_return, faults, tallied),
            transition,
            columns,
        )

    def play_round(
        self, learner: Learner, play: Play, episodes_key: KeyData, chances: Tree
    ) -> tuple[Play, Rollout, EpisodeTotals]:
        """`chances` are the policy's noise and a key for the environments, for each step."""

        def restart(play: Play, done: Array) -> Play:
            restarted = select_rows(done, self.begin(as_key(episodes_key), play.episode + 1), play)
            return restarted._replace(faults=misfits.earlier(play.faults, restarted.faults))

        def take_step(play: Play, inputs: tuple[Array, PRNGKeyArray]) -> tuple[Play, Tree]:
            play, transition, columns = self.step(learner, play, *inputs)
            done = transition.terminated | transition.truncated
            # Most steps end no episode, and a reset costs more than a step.
            next_play = jax.lax.cond(done.any(), restart, lambda play, done: play, play, done)
            return next_play, (transition, play.raw_return, play.length, columns)

        if self._actor.refresh:
            play = play._replace(carry=self._actor.refresh(learner.weights, learner.model_state, play.carry))
        last_play, (rollout, raw_return, length, columns) = jax.lax.scan(take_step, play, chances)
        done = rollout.terminated | rollout.truncated
        info = jax.tree.map(lambda each: tallies.totals(self._reading, in_a_row(each), done), columns)
        totals = EpisodeTotals(done.sum(), raw_return.sum(where=done), length.sum(where=done), info)
        return last_play, rollout._replace(carry=play.carry), totals


class CompiledCollector(Collector):
    """Fuses the rounds of an epoch, and their updates, into one program.

    Attributes:
      play: The episodes under way.
      parameters: What `call_envs` has changed in the environment.
    """

    play: Play

    def __init__(
        self, env: CompiledEnv, actor: Actor, devices: Devices, shape: tuple[int, int], settings: CollectionSettings
    ) -> None:
        if settings.end_on_life_loss:
            raise UsageError("end_on_life_loss needs a Gymnasium environment with info['lives']. Leave it out.")
        if settings.async_mode:
            raise UsageError(
                "async_mode is for host environments, and this one is compiled with the update. Leave it out."
            )
        super().__init__(devices, shape)
        self._env, self._actor, self._observation_space = env, actor, env.observation_space
        self.parameters: Parameters = {}
        self._player = Player(env, actor, shape[1], settings.max_timestep, settings.clip_rewards)
        self._begin = devices.jit(
            lambda key, episode, values: self._player.with_parameters(values).begin(as_key(key), episode),
            compiler_options=run_once_options(),
        )
        self._one_round = devices.jit(self._draw_and_play)

    def start(self, seed: int, first_episode: int = 0, statistics: Statistics | None = None) -> None:
        self._start(seed, first_episode, {})

    def restart(self, seed: int, saved: NamedArrays, statistics: Statistics | None = None) -> None:
        if host_calls.are_saved(of_first_host(saved)):
            raise calls_lost_error()
        self._start(seed, next_episode(saved), parameters.from_saved(self._env, saved))

    def resume(self, seed: int, saved: NamedArrays) -> str | None:
        self.restart(seed, saved)
        of_tallies = f"{tallies.FIELD}/"  # They have no bearing on the episodes.
        if any(not line.startswith(of_tallies) for line in mismatches(self.state(), saved)):
            return "the environment's state has another form now"
        tallied = tallies.restored(self.play.tallies, saved, saved["length"])
        self.play = self.devices.place(from_named(self.play, saved)._replace(tallies=tallied))
        return None

    def state(self) -> Tree:
        play = self.play._replace(faults=())
        return play._asdict() | parameters.to_saved(self.parameters) if self.parameters else play

    def first_observations(self, seed: int, n: int) -> Tree:
        keys = jax.random.split(as_key(derive_key(seed, "first observations")), n)
        return jax.device_get(jax.jit(lambda keys: reset_batch(self._env, keys)[1])(keys))

    def call_envs(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """One object stands for all the environments, so it is called once."""
        answer, self.parameters = parameters.call(self._env, self.parameters, name, args, kwargs)
        return [answer] * self.shape[1]

    def offered_mask(self) -> str | None:
        return adapted.offered_mask(self._env)

    def deferred_check(self) -> Callable[[], None]:
        return functools.partial(self.play.faults.check, self._observation_space)

    def collect(self, learner: Learner, epoch: int, round_index: int, clock: Clock) -> tuple[Rollout, EpisodeTotals]:
        self.play, *played = self._one_round(learner, self.play, self.keys(epoch, round_index), clock, self.parameters)
        self.deferred_check()()
        return tuple(played)

    def epoch_runner(self, consume: Consume, n_rounds: int) -> RunEpoch:
        def collect_and_consume(
            state: Tree, play: Play, keys: KeyData, learning_keys: KeyData, clock: Clock, values: Parameters
        ) -> Tree:
            player = self._player.with_parameters(values)

            def take_round(carried: Tree, inputs: Tree) -> tuple[Tree, Tree]:
                ((learner, replay), play), (chances, key, step) = carried, inputs
                play, rollout, totals = player.play_round(learner, play, keys[0], chances)
                rollout, totals = self.devices.for_learning((rollout, totals))
                learner, replay, report = consume(learner, replay, rollout, totals, key, clock._replace(step=step))
                return ((learner, replay), play), report

            steps = clock.step + jnp.arange(n_rounds, dtype=jnp.float32) * (self.shape[0] * self.shape[1])
            carried, reports = jax.lax.scan(
                take_round, (state, play), (self._draw(keys, clock, n_rounds), learning_keys, steps)
            )
            return carried, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), reports)

        return FusedEpoch(self, collect_and_consume, self._compiler(collect_and_consume, donate_argnums=0), n_rounds)

    def _start(self, seed: int, first_episode: int, values: Parameters) -> None:
        self.seed, self.parameters = seed, values
        episode = np.full(self.shape[1], first_episode, np.int32)
        self.play = self._begin(derive_key(seed, "episodes"), episode, values)

    def keys(self, *counters: int) -> KeyData:
        of_epoch = [derive_key(self.seed, purpose, *counters) for purpose in ("noise", "environment")]
        return np.stack([derive_key(self.seed, "episodes"), *of_epoch])

    def _draw(self, keys: KeyData, clock: Clock, n_rounds: int) -> tuple[Array, PRNGKeyArray]:
        """Returns the policy's noise and the environments' keys, as [round, time, ...]."""
        n_steps, n_envs = self.shape
        noise = self._actor.collecting_noise(as_key(keys[1]), (n_rounds * n_steps, n_envs), clock)
        return noise.reshape(n_rounds, n_steps, *noise.shape[1:]), jax.random.split(
            as_key(keys[2]), (n_rounds, n_steps)
        )

    def _draw_and_play(self, learner: Learner, play: Play, keys: KeyData, clock: Clock, values: Parameters) -> Tree:
        return self._player.with_parameters(values).play_round(
            learner, play, keys[0], jax.tree.map(lambda leaf: leaf[0], self._draw(keys, clock, 1))
        )


@dataclasses.dataclass
class FusedEpoch:
    """A `RunEpoch` that is one pure `function`, so that several runs can take their epochs in one call."""

    collector: CompiledCollector
    function: Callable[..., Tree]
    compiled_for: Callable[[Learner], Compiled]
    n_rounds: int
    _offered: tuple[Tree, Tree] | None = None

    @property
    def runs_alone(self) -> bool:
        """A program that runs share was traced with the environment as it was made, and `call_envs` has changed it."""
        return bool(self.collector.parameters)

    def arguments(self, learner: Learner, replay: Tree, epoch: int, clock: Clock) -> tuple[Any, ...]:
        """Returns those of `function`, for the environment as it was made."""
        collector = self.collector
        return (
            (learner, replay),
            collector.play,
            collector.keys(epoch),
            round_keys(collector.seed, "learning", epoch, self.n_rounds),
            clock,
            {},
        )

    def offer(self, arguments: tuple[Any, ...], result: Tree) -> None:
        """Takes this run's part of such a call. The user's code runs before the next epoch, and may make it stale."""
        self._offered = arguments, result

    def __call__(self, learner: Learner, replay: Tree, epoch: int, clock: Clock) -> tuple[Learner, Tree, list[Tree]]:
        arguments = *self.arguments(learner, replay, epoch, clock)[:-1], self.collector.parameters
        offered, self._offered = self._offered, None
        compiled = self.compiled_for(learner)
        if offered and _are_same(offered[0], arguments):
            compiled.capture(*arguments)
            result = offered[1]
        else:
            result = compiled(*arguments)
        ((learner, replay), self.collector.play), reports = result
        return learner, replay, [reports]


def _are_same(first: Tree, second: Tree) -> bool:
    """Arrays on a device go by identity, since reading them would wait for it."""
    structure: Any = jax.tree.structure(first)
    return structure == jax.tree.structure(second) and all(
        one is other
        or (not (isinstance(one, jax.Array) or isinstance(other, jax.Array)) and np.array_equal(one, other))
        for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    )


class CompiledEvaluator(Evaluator):
    """Plays every episode at once, each in an environment of its own."""

    def __init__(
        self,
        env: CompiledEnv,
        actor: Actor,
        devices: Devices,
        n_episodes: int,
        step_cap: int | None,
        clip_rewards: bool,
    ) -> None:
        self._actor, self._n_episodes, self._observation_space = actor, n_episodes, env.observation_space
        self._step_cap = min(step_cap or _LONGEST_EPISODE, _LONGEST_EPISODE)
        self._player = Player(env, actor, n_episodes, None, clip_rewards)
        self._n_columns = len(adapted.reading_of(env).reductions)
        self._play_compiled = devices.jit(self._play_all, compiler_options=small_network_options())

    def play(self, learner: Learner, seed: int, temperature: float) -> Episodes:
        played, faults = self._play_compiled(learner, derive_key(seed, "evaluation"), np.float32(temperature))
        faults.check(self._observation_space)
        return Episodes(*jax.device_get(played))

    def _play_all(self, learner: Learner, key: KeyData, temperature: Array) -> Tree:
        episodes_key, steps_key = jax.random.split(as_key(key))

        def take_step(carried: tuple[Play, Array, Array, Array]) -> tuple[Play, Array, Array, Array]:
            play, processed_return, is_over, columns = carried
            noise_key, env_key = jax.random.split(jax.random.fold_in(steps_key, play.length.max()))
            noise = temperature * self._actor.draw_noise(noise_key, (self._n_episodes,))
            moved, transition, newer = self._player.step(learner, play, noise, env_key)
            is_finite = finite_rows(self._observation_space, play.observation)
            moved = moved._replace(raw_return=jnp.where(is_finite, moved.raw_return, jnp.nan))
            processed_return += jnp.where(is_over, 0, transition.reward)
            return (
                select_rows(is_over, play, moved),
                processed_return,
                is_over | transition.terminated | transition.truncated,
                select_rows(is_over, columns, newer) if len(newer) else columns,
            )

        zeros = jnp.zeros(self._n_episodes, jnp.int32)
        unread = jnp.zeros((self._n_episodes, self._n_columns, 2))
        start = self._player.begin(episodes_key, zeros), zeros.astype(jnp.float32), zeros.astype(bool), unread
        play, processed_return, is_over, columns = jax.lax.while_loop(
            lambda carried: ~carried[2].all() & (carried[0].length.max() < self._step_cap), take_step, start
        )
        return (play.raw_return, processed_return, play.length, ~is_over, columns), play.faults
