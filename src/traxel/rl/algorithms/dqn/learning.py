"""Deep Q-learning (Mnih et al., 2015) and its common extensions, as pure functions."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.updates import mean_where, repeat
from traxel.rl.networks.kinds import QNetwork
from traxel.rl.replay.ring import NStepTransitions, Replay, Ring
from traxel.rl.tracking.metrics import GRADIENTS_L2, N_OPTIMIZER_STEPS, N_UPDATES, REPLAY_SIZE
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar, value_at
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import LEARNING_RATE

QValues = Float[Array, "batch action"]

_LEAST_PRIORITY = 1e-6
_OVERWHELMING = 1e30

METRICS = (
    TD_LOSS := Metric("train/td_loss", "The Huber or squared loss of the TD error.", must_be_finite=True),
    CQL_LOSS := Metric("train/cql_loss", "The conservative penalty, if it has any weight.", must_be_finite=True),
    Q_MEAN := Metric("train/q_mean", "The mean Q value of the actions that were taken."),
    EXPLORATION_RATE := Metric(
        "training/exploration_rate", "The chance of a random action, in a run that collects.", reduction="last"
    ),
    LEARNING_RATE,
    GRADIENTS_L2,
    N_OPTIMIZER_STEPS,
    N_UPDATES,
    REPLAY_SIZE,
)


def q_of(q: QValues, action: Array) -> PerSample:
    # A mask, not an index: the gradient of an index is a scatter, which is slow.
    return jnp.where(jax.nn.one_hot(action, q.shape[1], dtype=bool), q, 0).sum(axis=1)


def td_target(reward: PerSample, discount: PerSample, next_q: QValues, chooser: QValues) -> PerSample:
    """reward + discount x next_q[argmax chooser]"""
    return reward + discount * q_of(next_q, chooser.argmax(axis=1))


def conservative_penalty(q: QValues, action: Array) -> PerSample:
    """log sum_a exp Q(a) - Q(action)"""
    return jax.nn.logsumexp(q, axis=1) - q_of(q, action)


def importance_weights(priority: PerSample, exponent: Scalar) -> PerSample:
    """(1 / priority)^exponent, scaled so that the batch's largest is 1."""
    return (priority.min() / priority) ** exponent


@dataclasses.dataclass(frozen=True)
class DQNLearning:
    """Binds DQN's functions to a network, an optimizer, a ring, and settings with their defaults filled in."""

    network: QNetwork
    optimizer: Optimizer
    ring: Ring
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
        """Epsilon-greedy, as noise: none, or so much on a random action that it wins."""
        chance, choice = jax.random.uniform(key, (2, *clocks.step.shape))
        rate = jnp.vectorize(lambda step: value_at(self.settings.exploration_rate, clocks._replace(step=step)))(
            clocks.step
        )
        n_actions = self.network.distribution.n_outputs
        action = jnp.where(chance < rate, (choice * n_actions).astype(jnp.int32), -1)
        return _OVERWHELMING * jax.nn.one_hot(action[..., None], n_actions)

    def learn(
        self, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Replay, Metrics]:
        settings = self.settings
        later = clock.after(settings.n_interactions_per_round)
        n_updates = jnp.where(replay.size >= settings.min_replay_size, settings.n_updates_per_round, 0)
        if period := settings.target_sync_steps:
            # The float step would not tell rounds apart in a long run.
            waited = learner.extras["steps_since_sync"] + settings.n_interactions_per_round
            learner = self.sync_target(learner, waited >= period)
            learner = learner._replace(extras=learner.extras | {"steps_since_sync": waited % period})

        def update(state: tuple[Learner, Tree], key: PRNGKeyArray) -> tuple[tuple[Learner, Tree], Metrics]:
            learner, priorities, metrics = self.update(state[0], replay._replace(priorities=state[1]), key, clock)
            return (learner, priorities), metrics

        (learner, priorities), metrics = repeat(update, (learner, replay.priorities), key, n_updates)
        metrics |= self.optimizer.rate_metrics(later)
        metrics |= {N_OPTIMIZER_STEPS.tag: n_updates, N_UPDATES.tag: learner.extras["n_updates"]}
        if self.is_online:
            metrics[EXPLORATION_RATE.tag] = value_at(settings.exploration_rate, later)
        return learner, replay._replace(priorities=priorities), metrics

    def sync_target(self, learner: Learner, is_due: Array) -> Learner:
        """Before the first update it is a plain copy, which also carries a warm start over."""
        is_first = learner.extras["n_updates"] == 0
        share = jnp.where(is_first, 1.0, self.settings.target_tau)
        move = lambda target: optax.incremental_update(learner.weights, target, share)  # noqa: E731
        target = jax.lax.cond(is_due | is_first, move, lambda target: target, learner.extras["target"])
        return learner._replace(extras=learner.extras | {"target": target})

    def update(
        self, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Tree, Metrics]:
        settings, priorities = self.settings, replay.priorities
        if settings.target_sync_updates:
            learner = self.sync_target(learner, learner.extras["n_updates"] % settings.target_sync_updates == 0)
        if priorities is None:
            indices, weight = self.ring.draw_uniformly(replay, key, settings.batch_size), jnp.ones(settings.batch_size)
        else:
            indices, priority = priorities.draw(key, settings.batch_size)
            weight = importance_weights(priority, value_at(settings.importance_exponent, clock))
        batch = self.ring.n_step_transitions(replay, indices, settings.gamma, settings.n_step_return)
        next_q = self.network.apply(learner.extras["target"], learner.model_state, batch.next_observation).parameters
        chooser = next_q
        if settings.double:
            chooser = self.network.apply(learner.weights, learner.model_state, batch.next_observation).parameters
        target = td_target(batch.reward, batch.discount, next_q, chooser)
        loss = functools.partial(self.loss, learner.model_state, batch, target, weight, jax.random.fold_in(key, 1))
        weights, slots, (model_state, error, metrics), own = self.optimizer.update(
            learner.weights, learner.slots, clock, loss
        )
        if priorities is not None:
            new = jnp.where(batch.is_whole, jnp.abs(error), 0) + _LEAST_PRIORITY
            priorities = priorities.updated(indices, new**settings.priority_exponent)
        extras = learner.extras | {"n_updates": learner.extras["n_updates"] + 1}
        metrics[GRADIENTS_L2.tag] = own["gradients_l2"]
        return Learner(weights, model_state, slots, extras), priorities, metrics

    def loss(
        self,
        model_state: Tree,
        batch: NStepTransitions,
        target: PerSample,
        weight: PerSample,
        key: PRNGKeyArray,
        weights: Tree,
    ) -> tuple[Scalar, tuple[Tree, PerSample, Metrics]]:
        """The mean of weight x (huber or square)(Q - target), plus cql_weight x the mean penalty."""
        q, _, model_state = self.network.apply(weights, model_state, batch.observation, key)
        chosen = q_of(q, batch.action[:, 0])
        error = chosen - target
        loss = mean_where(
            weight * (optax.huber_loss(error) if self.settings.loss == "huber" else error**2), batch.is_whole
        )
        metrics = {TD_LOSS.tag: loss, Q_MEAN.tag: mean_where(chosen, batch.is_whole)}
        if self.settings.cql_weight:
            metrics[CQL_LOSS.tag] = mean_where(conservative_penalty(q, batch.action[:, 0]), batch.is_whole)
            loss += self.settings.cql_weight * metrics[CQL_LOSS.tag]
        return loss, (model_state, error, metrics)
