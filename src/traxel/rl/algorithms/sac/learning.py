"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018), as pure functions."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.off_policy import CRITIC_LOSS, OF_ROUNDS, Q_MEAN, learn_for_a_round, polyak_share
from traxel.rl.algorithms.updates import mean_where
from traxel.rl.networks.critics import ActorAndCritics, SquashedGaussian
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.tracking.metrics import GRADIENTS_L2
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar, value_at
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric

QValues = Float[Array, "critic batch"]

METRICS = (
    CRITIC_LOSS,
    ACTOR_LOSS := Metric("train/actor_loss", "Minus the soft value of the actor's own actions.", must_be_finite=True),
    ENTROPY := Metric("train/entropy", "The mean of -log p of the actor's own actions, which lie from -1 to 1."),
    ENTROPY_WEIGHT := Metric("train/entropy_weight", "The temperature, alpha.", must_be_finite=True),
    *OF_ROUNDS,
)


def soft_value(q: QValues, log_prob: PerSample, alpha: Scalar) -> PerSample:
    """min_i Q_i(s, a) - alpha log p(a | s), for an action from the actor"""
    return q.min(axis=0) - alpha * log_prob


def temperature_loss(log_alpha: Scalar, log_prob: PerSample, target_entropy: float) -> PerSample:
    """-log alpha x (log p + target). Alpha rises while the entropy is below the target."""
    return -log_alpha * (log_prob + target_entropy)


@dataclasses.dataclass(frozen=True)
class SACLearning:
    """Binds SAC's functions to a network, settings with their defaults filled in, and optimizers.

    Those are called 'actor', 'critics' and 'temperature', and so are their slots.
    """

    network: ActorAndCritics
    optimizers: Mapping[str, Optimizer]
    settings: Any

    def algorithm(self) -> ReplayAlgorithm:
        actor = self.network.exploring_actor(self.settings.min_replay_size)
        return ReplayAlgorithm(self.init, actor, self.network.observe, self.learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, model_state = self.network.init(key)
        self.network.check_batch_fits("batch_size", self.settings.batch_size, weights)
        actor, critics = self.network.split(weights)
        temperature = {"log_alpha": jnp.float32(math.log(self.settings.initial_entropy_weight or 1))}
        parts = {"actor": actor, "critics": critics, "temperature": temperature}
        slots = {name: self.optimizers[name].init(part) for name, part in parts.items()}
        extras = {"target": critics, "temperature": temperature, "n_updates": jnp.int32(0)}
        return Learner(weights, model_state, slots, extras)

    def learn(
        self, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Replay, Metrics]:
        return learn_for_a_round(self.update, self.optimizers["actor"], self.settings, learner, replay, key, clock)

    def update(
        self, clock: Clock, learner: Learner, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Learner, PerSample, Metrics]:
        """Moves the target critics, then trains the critics, then the actor on those, then the temperature."""
        network, settings, extras, slots = self.network, self.settings, learner.extras, dict(learner.slots)
        (actor, critics), state, keys = network.split(learner.weights), learner.model_state, jax.random.split(key, 4)
        temperature, is_learned = extras["temperature"], settings.entropy_weight is None
        alpha = jnp.exp(temperature["log_alpha"]) if is_learned else value_at(settings.entropy_weight, clock)
        share = polyak_share(extras["n_updates"], settings.target_tau, settings.target_sync_updates)
        target = optax.incremental_update(critics, extras["target"], share)

        def descend(name: str, weights: Tree, loss: Any) -> tuple[Tree, Tree, Metrics]:
            weights, slots[name], aux, metrics = self.optimizers[name].update(weights, slots[name], clock, loss)
            return weights, aux, metrics

        def critic_loss(critics: Tree) -> tuple[Scalar, Tree]:
            parameters, _ = network.action_parameters(actor, state, batch.next_observation)
            next_action, log_prob = self.sample(parameters, keys[0])
            next_q, _ = network.q_values(target, state, batch.next_observation, next_action)
            q, changed = network.q_values(critics, state, batch.observation, batch.action, keys[1])
            errors = q - (batch.reward + batch.discount * soft_value(next_q, log_prob, alpha))[None]
            return batch.mean((errors**2).sum(axis=0) / 2), (changed, q.mean(axis=0), jnp.abs(errors).mean(axis=0))

        critics, (state, q_mean, errors), of_critics = descend("critics", critics, critic_loss)

        def actor_loss(actor: Tree) -> tuple[Scalar, Tree]:
            parameters, changed = network.action_parameters(actor, state, batch.observation, keys[2])
            action, log_prob = self.sample(parameters, keys[3])
            q, _ = network.q_values(critics, state, batch.observation, action)
            return -batch.mean(soft_value(q, log_prob, alpha)), (changed, log_prob)

        actor, (state, log_prob), of_actor = descend("actor", actor, actor_loss)
        if is_learned:
            temperature, _, _ = descend(
                "temperature",
                temperature,
                lambda own: (batch.mean(temperature_loss(own["log_alpha"], log_prob, settings.target_entropy)), None),
            )
        extras = {"target": target, "temperature": temperature, "n_updates": extras["n_updates"] + 1}
        metrics = {
            CRITIC_LOSS.tag: of_critics["loss"],
            ACTOR_LOSS.tag: of_actor["loss"],
            Q_MEAN.tag: mean_where(q_mean, batch.is_whole),
            ENTROPY.tag: -mean_where(log_prob, batch.is_whole),
            ENTROPY_WEIGHT.tag: alpha,
            GRADIENTS_L2.tag: jnp.hypot(of_critics["gradients_l2"], of_actor["gradients_l2"]),
        }
        return Learner(actor | critics, state, slots, extras), errors, metrics

    def sample(self, parameters: Array, key: PRNGKeyArray) -> tuple[Array, PerSample]:
        assert isinstance(self.network.distribution, SquashedGaussian)
        return self.network.distribution.sample_and_log_prob(parameters, key)
