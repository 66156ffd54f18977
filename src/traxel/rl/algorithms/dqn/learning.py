"""Deep Q-learning (Mnih et al., 2015) and its common extensions, as pure functions."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.off_policy import OF_ROUNDS, Q_MEAN, learn_for_a_round
from traxel.rl.algorithms.updates import mean_where
from traxel.rl.masks import is_masked
from traxel.rl.networks.kinds import QNetwork
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.tracking.metrics import GRADIENTS_L2
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar, value_at
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric

QValues = Float[Array, "batch action"]

_OVERWHELMING = 1e30

METRICS = (
    TD_LOSS := Metric("train/td_loss", "The Huber, squared or quantile loss of the TD error.", must_be_finite=True),
    CQL_LOSS := Metric("train/cql_loss", "The conservative penalty, if it has any weight.", must_be_finite=True),
    EXPLORATION_RATE := Metric(
        "training/exploration_rate", "The chance of a random action, in a run that collects.", reduction="last"
    ),
    *OF_ROUNDS,
)


def q_of(q: Array, action: Array) -> Array:
    """Takes Q values, or [batch, action, quantile]."""
    # A mask, not an index: the gradient of an index is a scatter, which is slow.
    is_chosen = jax.nn.one_hot(action, q.shape[1], dtype=bool)
    return jnp.where(jnp.expand_dims(is_chosen, range(2, q.ndim)), q, 0).sum(axis=1)


def td_target(reward: PerSample, discount: PerSample, next_q: Array, chooser: QValues) -> Array:
    """reward + discount x next_q[argmax chooser], for each quantile if there are any"""
    reward, discount = (jnp.expand_dims(each, range(1, next_q.ndim - 1)) for each in (reward, discount))
    return reward + discount * q_of(next_q, chooser.argmax(axis=1))


def conservative_penalty(q: QValues, action: Array) -> PerSample:
    """log sum_a exp Q(a) - Q(action)"""
    return jax.nn.logsumexp(q, axis=1) - q_of(q, action)


@dataclasses.dataclass(frozen=True)
class DQNLearning:
    """Binds DQN's functions to a network, an optimizer, and settings with their defaults filled in."""

    network: QNetwork
    optimizer: Optimizer
    settings: Any
    is_online: bool

    def algorithm(self) -> ReplayAlgorithm:
        actor = self.network.actor()._replace(explore=self.explore)
        return ReplayAlgorithm(self.init, actor, self.network.observe, self.learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, model_state = self.network.init(key)
        extras = {"target": weights, "n_updates": jnp.int32(0), "steps_since_sync": jnp.int32(0)}
        return Learner(weights, model_state, self.optimizer.init(weights), extras)

    def explore(self, key: PRNGKeyArray, clocks: Clock) -> Array:
        """Epsilon-greedy, as noise: none, or so much on a random action that it wins.

        A mask is not known yet, so then every action gets a random amount, and the allowed one with the most wins.
        """
        chance, choice = jax.random.uniform(key, (2, *clocks.step.shape))
        rate = jnp.vectorize(lambda step: value_at(self.settings.exploration_rate, clocks._replace(step=step)))(
            clocks.step
        )
        n_actions = self.network.distribution.n_outputs
        if is_masked(self.network.observation_space):
            amounts = jax.random.uniform(jax.random.fold_in(key, 1), (*chance.shape, 1, n_actions), minval=1, maxval=2)
            return jnp.where((chance < rate)[..., None, None], _OVERWHELMING * amounts, 0)
        action = jnp.where(chance < rate, (choice * n_actions).astype(jnp.int32), -1)
        return _OVERWHELMING * jax.nn.one_hot(action[..., None], n_actions)

    def learn(
        self, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Replay, Metrics]:
        settings = self.settings
        if period := settings.target_sync_steps:
            # The float step would not tell rounds apart in a long run.
            waited = learner.extras["steps_since_sync"] + settings.n_interactions_per_round
            learner = self.sync_target(learner, waited >= period)
            learner = learner._replace(extras=learner.extras | {"steps_since_sync": waited % period})
        learner, replay, metrics = learn_for_a_round(self.update, self.optimizer, settings, learner, replay, key, clock)
        if self.is_online:
            metrics[EXPLORATION_RATE.tag] = value_at(
                settings.exploration_rate, clock.after(settings.n_interactions_per_round)
            )
        return learner, replay, metrics

    def sync_target(self, learner: Learner, is_due: Array) -> Learner:
        """Before the first update it is a plain copy, which also carries a warm start over."""
        is_first = learner.extras["n_updates"] == 0
        share = jnp.where(is_first, 1.0, self.settings.target_tau)
        move = lambda target: optax.incremental_update(learner.weights, target, share)  # noqa: E731
        target = jax.lax.cond(is_due | is_first, move, lambda target: target, learner.extras["target"])
        return learner._replace(extras=learner.extras | {"target": target})

    def update(
        self, clock: Clock, learner: Learner, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Learner, PerSample, Metrics]:
        settings = self.settings
        if settings.target_sync_updates:
            learner = self.sync_target(learner, learner.extras["n_updates"] % settings.target_sync_updates == 0)
        next_q, chooser, _ = self.estimates(learner.extras["target"], learner.model_state, batch.next_observation)
        if settings.double:
            _, chooser, _ = self.estimates(learner.weights, learner.model_state, batch.next_observation)
        target = td_target(batch.reward, batch.discount, next_q, chooser)
        loss = functools.partial(self.loss, learner.model_state, batch, target, key)
        weights, slots, (model_state, error, metrics), own = self.optimizer.update(
            learner.weights, learner.slots, clock, loss
        )
        extras = learner.extras | {"n_updates": learner.extras["n_updates"] + 1}
        metrics[GRADIENTS_L2.tag] = own["gradients_l2"]
        return Learner(weights, model_state, slots, extras), error, metrics

    def loss(
        self, model_state: Tree, batch: Batch, target: Array, key: PRNGKeyArray, weights: Tree
    ) -> tuple[Scalar, tuple[Tree, PerSample, Metrics]]:
        """The mean of weight x the TD loss, plus cql_weight x the mean penalty."""
        estimates, q, model_state = self.estimates(weights, model_state, batch.observation, key)
        losses, error = self.td_losses(estimates, batch.action[:, 0], target)
        loss = batch.mean(losses)
        metrics = {TD_LOSS.tag: loss, Q_MEAN.tag: mean_where(q_of(q, batch.action[:, 0]), batch.is_whole)}
        if self.settings.cql_weight:
            metrics[CQL_LOSS.tag] = mean_where(conservative_penalty(q, batch.action[:, 0]), batch.is_whole)
            loss += self.settings.cql_weight * metrics[CQL_LOSS.tag]
        return loss, (model_state, error, metrics)

    def estimates(
        self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None
    ) -> tuple[Array, QValues, Tree]:
        """Returns what is fitted for each action, the Q values, and the model state."""
        q, _, state = self.network.apply(weights, state, windows, key)
        return q, q, state

    def td_losses(self, estimates: Array, action: Array, targets: Array) -> tuple[PerSample, PerSample]:
        """(huber or square)(Q - target). Also returns that difference."""
        error = q_of(estimates, action) - targets
        return optax.huber_loss(error) if self.settings.loss == "huber" else error**2, error
