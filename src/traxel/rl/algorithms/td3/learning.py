"""Twin delayed DDPG (Fujimoto et al., 2018) and its cloning term (Fujimoto and Gu, 2021), as pure functions."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.off_policy import CRITIC_LOSS, OF_ROUNDS, Q_MEAN, learn_for_a_round, polyak_share
from traxel.rl.algorithms.updates import mean_where
from traxel.rl.networks.critics import ActorAndCritics
from traxel.rl.replay.replay import Batch
from traxel.rl.tracking.metrics import GRADIENTS_L2
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric

Actions = Float[Array, "batch action"]

METRICS = (
    CRITIC_LOSS,
    ACTOR_LOSS := Metric(
        "train/actor_loss",
        "Minus the first critic's Q of the actor's actions, with any cloning term.",
        must_be_finite=True,
    ),
    *OF_ROUNDS,
)


def smoothed(action: Actions, normal: Actions, std: float, clip: float) -> Actions:
    """clip(a + clip(std x normal, -clip, clip), -1, 1)"""
    return jnp.clip(action + jnp.clip(std * normal, -clip, clip), -1, 1)


def actor_losses(q: PerSample, action: Actions, batch: Batch, cloning_weight: float) -> PerSample:
    """-Q; or with cloning, -Q / mean |Q| + weight x mean_i (a_i - logged_i)^2, which suits any scale of reward."""
    if not cloning_weight:
        return -q
    size = jax.lax.stop_gradient(mean_where(jnp.abs(q), batch.is_whole)) + 1e-8
    return -q / size + cloning_weight * ((action - batch.action) ** 2).mean(axis=1)


@dataclasses.dataclass(frozen=True)
class TD3Learning:
    """Binds TD3's functions to a network, the optimizers 'actor' and 'critics', and filled-in settings."""

    network: ActorAndCritics
    optimizers: Mapping[str, Optimizer]
    settings: Any

    def algorithm(self) -> ReplayAlgorithm:
        actor = self.network.exploring_actor(self.settings.min_replay_size, self.settings.exploration_noise)
        learn = functools.partial(learn_for_a_round, self.update, self.optimizers["actor"], self.settings)
        return ReplayAlgorithm(self.init, actor, self.network.observe, learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, model_state = self.network.init(key)
        self.network.check_batch_fits("batch_size", self.settings.batch_size, weights)
        actor, critics = self.network.split(weights)
        slots = {"actor": self.optimizers["actor"].init(actor), "critics": self.optimizers["critics"].init(critics)}
        latest = {"loss": jnp.float32(0), "gradients_l2": jnp.float32(0)}
        return Learner(weights, model_state, slots, {"target": weights, "of_actor": latest, "n_updates": jnp.int32(0)})

    def update(
        self, clock: Clock, learner: Learner, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Learner, PerSample, Metrics]:
        """Trains the critics. Once in `policy_delay` updates, the targets move before that and the actor after."""
        network, settings, n_updates = self.network, self.settings, learner.extras["n_updates"]
        (actor, critics), state, keys = network.split(learner.weights), learner.model_state, jax.random.split(key, 3)
        share = polyak_share(n_updates, settings.target_tau, settings.policy_delay)
        target = optax.incremental_update(learner.weights, learner.extras["target"], share)
        td_target = self.td_target(target, state, batch, keys[0])

        def critic_loss(critics: Tree) -> tuple[Scalar, Tree]:
            q, changed = network.q_values(critics, state, batch.observation, batch.action, keys[1])
            errors = q - td_target[None]
            return batch.mean((errors**2).sum(axis=0) / 2), (changed, q.mean(axis=0), jnp.abs(errors).mean(axis=0))

        critics, critic_slots, (state, q_mean, errors), of_critics = self.optimizers["critics"].update(
            critics, learner.slots["critics"], clock, critic_loss
        )

        def actor_loss(actor: Tree) -> tuple[Scalar, Tree]:
            parameters, changed = network.action_parameters(actor, state, batch.observation, keys[2])
            action = network.distribution.greedy_sample(parameters)
            q, _ = network.q_values(critics, state, batch.observation, action)
            return batch.mean(actor_losses(q[0], action, batch, settings.cloning_weight)), changed

        actor, actor_slots, state, of_actor = jax.lax.cond(
            n_updates % settings.policy_delay == 0,
            lambda: self.optimizers["actor"].update(actor, learner.slots["actor"], clock, actor_loss),
            lambda: (actor, learner.slots["actor"], state, learner.extras["of_actor"]),
        )
        metrics = {
            CRITIC_LOSS.tag: of_critics["loss"],
            ACTOR_LOSS.tag: of_actor["loss"],
            Q_MEAN.tag: mean_where(q_mean, batch.is_whole),
            GRADIENTS_L2.tag: jnp.hypot(of_critics["gradients_l2"], of_actor["gradients_l2"]),
        }
        extras = {"target": target, "of_actor": of_actor, "n_updates": n_updates + 1}
        return Learner(actor | critics, state, {"actor": actor_slots, "critics": critic_slots}, extras), errors, metrics

    def td_target(self, target: Tree, state: Tree, batch: Batch, key: PRNGKeyArray) -> PerSample:
        """reward + discount x min_i Q_i(s', smoothed actor(s')), all by the target networks"""
        network, (actor, critics) = self.network, self.network.split(target)
        action = network.distribution.greedy_sample(network.action_parameters(actor, state, batch.next_observation)[0])
        normal = jax.random.normal(key, action.shape, jnp.float32)
        action = smoothed(action, normal, self.settings.target_noise, self.settings.target_noise_clip)
        next_q, _ = network.q_values(critics, state, batch.next_observation, action)
        return batch.reward + batch.discount * next_q.min(axis=0)
