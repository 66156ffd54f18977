"""Collection and evaluation in compiled environments, each as one program."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel.models.contract import Tree
from traxel.rl.algorithms.contract import Actor, select_rows
from traxel.rl.batches import finite_rows
from traxel.rl.collectors.contract import CollectionSettings, Collector, Consume, Episodes, Evaluator
from traxel.rl.envs.compiled import CompiledEnv, reset_batch, step_batch
from traxel.rl.rollout import EpisodeTotals, Rollout
from traxel.seeds import KeyData, derive_key
from traxel.trainer.devices import Devices, as_key, small_network_options
from traxel.trainer.named_arrays import NamedArrays, from_named, mismatches
from traxel.trainer.state import Learner


class Play(NamedTuple):
    """A batch of environments in mid-episode."""

    env_state: Tree
    observation: Tree
    carry: Tree
    episode: Array
    length: Array
    raw_return: Array


class Player:
    """The pure functions that collection and evaluation share."""

    def __init__(self, env: CompiledEnv, actor: Actor, n_envs: int, step_cap: int | None, clip_rewards: bool) -> None:
        self._env, self._actor, self._n_envs, self._clip_rewards = env, actor, n_envs, clip_rewards
        limits = (env.max_episode_steps, step_cap, np.iinfo(np.int32).max)
        self._max_length = min(int(limit) for limit in limits if limit)

    def begin(self, key: PRNGKeyArray, episode: Array) -> Play:
        def episode_key(index: Array, number: Array) -> PRNGKeyArray:
            return jax.random.fold_in(jax.random.fold_in(key, index), number)

        env_state, observation = reset_batch(self._env, jax.vmap(episode_key)(jnp.arange(self._n_envs), episode))
        length, raw_return = jnp.zeros(self._n_envs, jnp.int32), jnp.zeros(self._n_envs, jnp.float32)
        return Play(env_state, observation, self._actor.initial_carry(self._n_envs), episode, length, raw_return)

    def step(self, learner: Learner, play: Play, noise: Array, key: PRNGKeyArray) -> tuple[Play, Rollout]:
        """Takes one step and resets nothing. The rollout has no time axis."""
        action, carry = self._actor.act(learner.weights, learner.model_state, play.carry, play.observation, noise)
        result = step_batch(self._env, play.env_state, action.in_space, jax.random.split(key, self._n_envs))
        length = play.length + 1
        # Clipping must not hide an infinite reward from the check for such.
        clipped = jnp.where(jnp.isinf(result.reward), result.reward, jnp.clip(result.reward, -1, 1))
        transition = Rollout(
            play.observation,
            action.sample,
            clipped if self._clip_rewards else result.reward,
            result.terminated,
            result.truncated | (length >= self._max_length),
            result.observation,
        )
        raw_return = play.raw_return + result.reward
        return Play(result.state, result.observation, carry, play.episode, length, raw_return), transition


class CompiledCollector(Collector):
    """Fuses the rollout and the update into one program."""

    def __init__(
        self,
        env: CompiledEnv,
        actor: Actor,
        consume: Consume,
        devices: Devices,
        shape: tuple[int, int],
        settings: CollectionSettings,
    ) -> None:
        self._actor, self._consume, self._devices, self._shape = actor, consume, devices, shape
        self._player = Player(env, actor, shape[1], settings.max_timestep, settings.clip_rewards)
        self._begin = devices.jit(lambda key, episode: self._player.begin(as_key(key), episode))
        self._epoch = devices.jit(self._collect_and_consume, compiler_options=small_network_options())

    def start(self, seed: int, first_episode: int = 0) -> None:
        self._seed = seed
        self._play: Play = self._begin(derive_key(seed, "episodes"), np.full(self._shape[1], first_episode, np.int32))

    def resume(self, seed: int, saved: NamedArrays) -> str | None:
        self.start(seed, int(saved["episode"].max()) + 1)
        if mismatches(self._play, saved):
            return "the environment's state has another form now"
        self._play = self._devices.replicate(from_named(self._play, saved))
        return None

    def state(self) -> Tree:
        return self._play

    def run_epoch(self, learner: Learner, epoch: int, step: int) -> tuple[Learner, Tree]:
        keys = [derive_key(self._seed, purpose, epoch) for purpose in ("noise", "environment", "learning")]
        all_keys = np.stack([derive_key(self._seed, "episodes"), *keys])
        self._play, result = self._epoch(learner, self._play, all_keys, np.float32(step))
        return result

    def _collect_and_consume(self, learner: Learner, play: Play, keys: KeyData, step: Array) -> tuple[Play, Tree]:
        episodes_key, noise_key, env_key, learning_key = keys

        def restart(play: Play, done: Array) -> Play:
            return select_rows(done, self._player.begin(as_key(episodes_key), play.episode + 1), play)

        def take_step(play: Play, inputs: tuple[Array, PRNGKeyArray]) -> tuple[Play, Tree]:
            play, transition = self._player.step(learner, play, *inputs)
            done = transition.terminated | transition.truncated
            # Most steps end no episode, and a reset costs more than a step.
            next_play = jax.lax.cond(done.any(), restart, lambda play, done: play, play, done)
            return next_play, (transition, play.raw_return, play.length)

        noise = self._actor.draw_noise(as_key(noise_key), self._shape)
        env_keys = jax.random.split(as_key(env_key), self._shape[0])
        first_carry = play.carry
        play, (rollout, raw_return, length) = jax.lax.scan(take_step, play, (noise, env_keys))
        done = rollout.terminated | rollout.truncated
        totals = EpisodeTotals(done.sum(), raw_return.sum(where=done), length.sum(where=done))
        return play, self._consume(learner, rollout._replace(carry=first_carry), totals, learning_key, step)


class CompiledEvaluator(Evaluator):
    """Plays every episode at once, each in an environment of its own."""

    def __init__(
        self,
        env: CompiledEnv,
        actor: Actor,
        devices: Devices,
        n_episodes: int,
        step_cap: int,
        clip_rewards: bool,
    ) -> None:
        self._actor, self._n_episodes, self._observation_space = actor, n_episodes, env.observation_space
        self._player = Player(env, actor, n_episodes, step_cap, clip_rewards)
        self._play_compiled = devices.jit(self._play_all)

    def play(self, learner: Learner, seed: int, temperature: float) -> Episodes:
        played = self._play_compiled(learner, derive_key(seed, "evaluation"), np.float32(temperature))
        return Episodes(*jax.device_get(played))

    def _play_all(self, learner: Learner, key: KeyData, temperature: Array) -> Tree:
        episodes_key, steps_key = jax.random.split(as_key(key))

        def take_step(carried: tuple[Play, Array, Array]) -> tuple[Play, Array, Array]:
            play, processed_return, is_over = carried
            noise_key, env_key = jax.random.split(jax.random.fold_in(steps_key, play.length.max()))
            noise = temperature * self._actor.draw_noise(noise_key, (self._n_episodes,))
            moved, transition = self._player.step(learner, play, noise, env_key)
            is_finite = finite_rows(self._observation_space, play.observation)
            moved = moved._replace(raw_return=jnp.where(is_finite, moved.raw_return, jnp.nan))
            processed_return += jnp.where(is_over, 0, transition.reward)
            return (
                select_rows(is_over, play, moved),
                processed_return,
                is_over | transition.terminated | transition.truncated,
            )

        zeros = jnp.zeros(self._n_episodes, jnp.int32)
        start = self._player.begin(episodes_key, zeros), zeros.astype(jnp.float32), zeros.astype(bool)
        play, processed_return, _ = jax.lax.while_loop(lambda carried: ~carried[2].all(), take_step, start)
        return play.raw_return, processed_return, play.length
