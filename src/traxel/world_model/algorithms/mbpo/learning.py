"""Model-based policy optimization (Janner et al., 2019): SAC on batches that are mostly simulated."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from traxel.rl.algorithms.sac.learning import SACLearning
from traxel.rl.algorithms.updates import learn_from_batches
from traxel.rl.batches import blank_observations
from traxel.rl.quick_random import quick_bits
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.replay.transitions import take
from traxel.rl.tracking.metrics import N_UPDATES
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm, Rollout, in_a_row
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner

BUFFER = "simulated"
"""The learner's extra that holds the latest simulated transitions, as one large `Batch`."""


@dataclasses.dataclass(frozen=True)
class MBPOLearning:
    """The replay buffer gives the real part of each batch, and the simulated buffer `n_simulated` more."""

    sac: SACLearning
    buffer_size: int
    n_simulated: int

    def algorithm(self) -> ReplayAlgorithm:
        return self.sac.algorithm()._replace(init=self.init, learn=self.learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        """No transition of the first buffer is whole."""
        network, learner = self.sac.network, self.sac.init(key)
        observation, flag = (
            jax.tree.map(lambda x: x[None], blank_observations(network.observation_space, 1)),
            jnp.zeros((1, 1), bool),
        )
        action, carry = network.distribution.blank_sample()[None], network.history.initial_carry(1)
        step = Rollout(observation, jnp.asarray(action), jnp.zeros((1, 1)), flag, flag, observation, carry)
        shapes = jax.eval_shape(self.as_batch, step)
        buffer = jax.tree.map(lambda leaf: jnp.zeros((self.buffer_size, *leaf.shape[1:]), leaf.dtype), shapes)
        return learner._replace(extras=learner.extras | {BUFFER: buffer})

    def as_batch(self, rollout: Rollout) -> Batch:
        """A rollout's truncated steps bootstrap, as real ones do."""
        steps: Any = in_a_row(self.sac.network.in_windows(rollout))
        discount = jnp.where(steps.terminated, 0, self.sac.settings.gamma).astype(jnp.float32)
        n = len(discount)
        everywhere = jnp.ones(n, bool), jnp.ones(n, jnp.float32), jnp.zeros(n, jnp.int32)
        return Batch(steps.observation, steps.action, steps.reward, discount, steps.next_observation, *everywhere)

    def learn(
        self, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Replay, Metrics]:
        settings, extras = self.sac.settings, dict(learner.extras)
        buffer: Batch = extras.pop(BUFFER)

        def update(learner: Learner, real: Batch, key: PRNGKeyArray) -> tuple[Learner, PerSample, Metrics]:
            rows = quick_bits(jax.random.fold_in(key, 1 << 16), self.n_simulated) % self.buffer_size
            batch = jax.tree.map(lambda *parts: jnp.concatenate(parts), real, take(buffer, rows))
            learner, errors, metrics = self.sac.update(clock, learner, batch, key)
            return learner, errors[: len(real.reward)], metrics

        n_updates = settings.n_updates_per_round * buffer.is_whole[0]
        learner, replay, metrics = learn_from_batches(
            update, learner._replace(extras=extras), replay, key, clock, n_updates
        )
        metrics |= self.sac.optimizers["actor"].rate_metrics(clock.after(settings.n_interactions_per_round))
        metrics[N_UPDATES.tag] = learner.extras["n_updates"]
        return learner._replace(extras=learner.extras | {BUFFER: buffer}), replay, metrics
