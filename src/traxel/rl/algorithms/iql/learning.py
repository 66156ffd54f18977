"""Implicit Q-learning (Kostrikov et al., 2022), as pure functions. No action is ever valued but a logged one."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.iql.network import ActorCriticsAndValue
from traxel.rl.algorithms.off_policy import CRITIC_LOSS, OF_ROUNDS, Q_MEAN, learn_for_a_round, polyak_share
from traxel.rl.algorithms.updates import mean_where
from traxel.rl.replay.replay import Batch
from traxel.rl.tracking.metrics import GRADIENTS_L2
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric

METRICS = (
    CRITIC_LOSS,
    VALUE_LOSS := Metric("train/value_loss", "The expectile loss of V against Q.", must_be_finite=True),
    ACTOR_LOSS := Metric("train/actor_loss", "The mean of -weight x log p(logged action).", must_be_finite=True),
    WEIGHT_MEAN := Metric("train/weight_mean", "The mean weight of a logged action."),
    *OF_ROUNDS,
)


def expectile_loss(difference: PerSample, expectile: float) -> PerSample:
    """|expectile - 1[d < 0]| x d^2"""
    return jnp.where(difference < 0, 1 - expectile, expectile) * difference**2


def action_weights(advantage: PerSample, beta: float, clip: float) -> PerSample:
    """min(exp(A / beta), clip)"""
    return jnp.exp(jnp.minimum(advantage / beta, math.log(clip)))


@dataclasses.dataclass(frozen=True)
class IQLLearning:
    """Binds IQL's functions to a network, the optimizers 'actor' and 'critics', and filled-in settings."""

    network: ActorCriticsAndValue
    optimizers: Mapping[str, Optimizer]
    settings: Any

    def algorithm(self) -> ReplayAlgorithm:
        actor = self.network.exploring_actor(self.settings.min_replay_size)
        learn = functools.partial(learn_for_a_round, self.update, self.optimizers["actor"], self.settings)
        return ReplayAlgorithm(self.init, actor, self.network.observe, learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, model_state = self.network.init(key)
        self.network.check_batch_fits("batch_size", self.settings.batch_size, weights)
        actor, critics = self.network.split(weights)
        slots = {"actor": self.optimizers["actor"].init(actor), "critics": self.optimizers["critics"].init(critics)}
        return Learner(weights, model_state, slots, {"target": critics, "n_updates": jnp.int32(0)})

    def update(
        self, clock: Clock, learner: Learner, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Learner, PerSample, Metrics]:
        """Moves the target critics, trains V and the critics in one step, and then the actor."""
        network, settings, n_updates = self.network, self.settings, learner.extras["n_updates"]
        (actor, critics), keys = network.split(learner.weights), jax.random.split(key)
        state = learner.model_state | {"value_scale": jnp.float32(1 / settings.reward_scale)}
        share = polyak_share(n_updates, settings.target_tau)
        target = optax.incremental_update(critics, learner.extras["target"], share)
        target_q = network.q_values(target, state, batch.observation, batch.action)[0].min(axis=0)
        next_value = network.values(critics, state, batch.next_observation)
        td_target = settings.reward_scale * batch.reward + batch.discount * next_value

        def critic_loss(critics: Tree) -> tuple[Scalar, Tree]:
            q, value, changed = network.q_values_and_value(critics, state, batch.observation, batch.action, keys[0])
            errors, advantage = q - td_target[None], target_q - value
            of_q = batch.mean((errors**2).sum(axis=0) / 2)
            of_value = batch.mean(expectile_loss(advantage, settings.expectile))
            q_mean = mean_where(q.mean(axis=0), batch.is_whole) / settings.reward_scale
            metrics = {CRITIC_LOSS.tag: of_q, VALUE_LOSS.tag: of_value, Q_MEAN.tag: q_mean}
            return of_q + of_value, (changed, advantage, jnp.abs(errors).mean(axis=0), metrics)

        critics, critic_slots, (state, advantage, errors, metrics), of_critics = self.optimizers["critics"].update(
            critics, learner.slots["critics"], clock, critic_loss
        )
        weight = action_weights(advantage, settings.beta, settings.weight_clip)

        def actor_loss(actor: Tree) -> tuple[Scalar, Tree]:
            parameters, changed = network.action_parameters(actor, state, batch.observation, keys[1])
            return -batch.mean(weight * network.distribution.log_prob(parameters, batch.action)), changed

        actor, actor_slots, state, of_actor = self.optimizers["actor"].update(
            actor, learner.slots["actor"], clock, actor_loss
        )
        metrics |= {
            ACTOR_LOSS.tag: of_actor["loss"],
            WEIGHT_MEAN.tag: mean_where(weight, batch.is_whole),
            GRADIENTS_L2.tag: jnp.hypot(of_critics["gradients_l2"], of_actor["gradients_l2"]),
        }
        slots, extras = {"actor": actor_slots, "critics": critic_slots}, {"target": target, "n_updates": n_updates + 1}
        return Learner(actor | critics, state, slots, extras), errors, metrics
