"""Advantage-weighted regression (Peng et al., 2019), as pure functions."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.awr.settings import AWRSettings
from traxel.rl.algorithms.cloning.learning import imitation_loss
from traxel.rl.algorithms.returns import td_lambda_returns
from traxel.rl.algorithms.updates import learn_from_batches, mean_where
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.tracking.metrics import N_OPTIMIZER_STEPS, N_UPDATES, REPLAY_SIZE
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar, value_at
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric

ByAge = Float[Array, " row"]
"""A number for each row of the replay buffer, the newest first."""
Loss = Callable[[Tree, Tree, Batch, PRNGKeyArray | None], tuple[Scalar, tuple[Tree, PerSample | None]]]
"""Also gives the model state, and errors for the replay."""

_PARTS = {"actor": ("torso", "policy_head"), "critic": ("value_torso", "value_head")}
_VALUE_BATCH = 512
_MOST_VALUE_SCALE = 1000.0


def _fit_metrics(part: str) -> dict[str, Metric]:
    """Declares what `fit` measures of the actor or the critic."""
    losses = {
        "loss": f"The {part}'s loss, as a mean over the epoch's updates.",
        "loss_pre": f"The {part}'s loss on one batch, before the epoch's updates.",
        "loss_post": f"The {part}'s loss on that batch, after the epoch's updates.",
        "loss_reduction": f"The share by which the {part}'s loss on that batch fell.",
    }
    others = {
        "gradients_l2": f"The mean norm of the {part}'s gradient, before clipping.",
        "learning_rate": f"The {part}'s learning rate in the epoch's updates.",
    }
    return {
        name: Metric(f"{part}/{name}", description, "opt", must_be_finite=name in losses)
        for name, description in (losses | others).items()
    }


_FIT_METRICS = {part: _fit_metrics(part) for part in _PARTS}
METRICS = (
    ADVANTAGE_MEAN := Metric("train/advantage_mean", "The mean advantage in the replay buffer."),
    ADVANTAGE_STD := Metric("train/advantage_std", "The standard deviation of the advantages in the replay buffer."),
    WEIGHT_MEAN := Metric("train/weight_mean", "The mean weight of an action in the replay buffer."),
    N_OPTIMIZER_STEPS,
    N_UPDATES,
    REPLAY_SIZE,
    *(metric for declared in _FIT_METRICS.values() for metric in declared.values()),
)


def advantage_weights(advantage: Array, mask: Array, beta: float, clip: float) -> Array:
    """min(exp(A / beta), clip), for A standardized over the mask."""
    centred = advantage - mean_where(advantage, mask)
    standardized = centred / (jnp.sqrt(mean_where(centred**2, mask)) + 1e-5)
    return jnp.exp(jnp.minimum(standardized / beta, jnp.log(clip)))


@dataclasses.dataclass(frozen=True)
class AWRLearning:
    """Binds AWR's functions to a network of two towers, an optimizer for each, and settings."""

    network: PolicyAndValue
    optimizers: dict[str, Optimizer]
    settings: AWRSettings

    def algorithm(self) -> ReplayAlgorithm:
        return ReplayAlgorithm(self.init, self.network.actor(), self.network.observe, self.learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, model_state = self.network.init(key)
        self.network.check_batch_fits("batch_size", self.settings.batch_size, weights)
        # The critic learns the mean reward of a step, whose size does not depend on the discount.
        model_state["value_scale"] = jnp.float32(1 / max(1 - self.settings.gamma, 1 / _MOST_VALUE_SCALE))
        slots = {part: self.optimizers[part].init({name: weights[name] for name in _PARTS[part]}) for part in _PARTS}
        return Learner(weights, model_state, slots, {"n_updates": jnp.int32(0)})

    def learn(
        self, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Replay, Metrics]:
        settings, (critic_key, actor_key) = self.settings, jax.random.split(key)
        reading_key = jax.random.fold_in(key, 2)
        returns, _, _ = self.assess(learner, replay, reading_key)
        critic_loss = functools.partial(self.critic_loss, replay, returns)
        learner, replay, critic = self.fit("critic", critic_loss, learner, replay, critic_key, clock)
        _, advantage, is_step = self.assess(learner, replay, reading_key)
        weight = advantage_weights(advantage, is_step, settings.beta, settings.weight_clip)
        actor_loss = functools.partial(self.actor_loss, replay, weight, clock)
        learner, replay, actor = self.fit("actor", actor_loss, learner, replay, actor_key, clock)
        n_updates = settings.n_critic_updates + settings.n_actor_updates
        learner = learner._replace(extras={"n_updates": learner.extras["n_updates"] + n_updates})
        mean = mean_where(advantage, is_step)
        return (
            learner,
            replay,
            {
                **critic,
                **actor,
                ADVANTAGE_MEAN.tag: mean,
                ADVANTAGE_STD.tag: jnp.sqrt(mean_where((advantage - mean) ** 2, is_step)),
                WEIGHT_MEAN.tag: mean_where(weight, is_step),
                N_OPTIMIZER_STEPS.tag: jnp.int32(n_updates),
                N_UPDATES.tag: learner.extras["n_updates"],
            },
        )

    def assess(self, learner: Learner, replay: Replay, key: PRNGKeyArray) -> tuple[ByAge, ByAge, Array]:
        """Returns the TD(lambda) return and the advantage of each row's transition, and whether it has one."""
        indices, values = replay.indices_at(jnp.arange(replay.capacity)), self.values(learner, replay, key)
        steps = replay.read(indices, key)
        (previous, is_step), (following, goes_on) = replay.previous(indices), replay.following(indices)
        successor = jnp.where(goes_on, replay.ages_of(following), -1)
        returns = td_lambda_returns(steps.reward, steps.discount, values, successor, self.settings.lambda_)
        return returns, returns - values[replay.ages_of(previous)], is_step

    def values(self, learner: Learner, replay: Replay, key: PRNGKeyArray) -> ByAge:
        """Works through the part of the replay that is in use, a batch at a time."""
        n = min(_VALUE_BATCH, replay.capacity)

        def fill_in(index: Array, values: ByAge) -> ByAge:
            start = jnp.minimum(index * n, replay.capacity - n)
            steps = replay.read(replay.indices_at(start + jnp.arange(n)), jax.random.fold_in(key, index))
            batch = self.network.apply(learner.weights, learner.model_state, steps.next_observation).value
            return jax.lax.dynamic_update_slice(values, batch * learner.model_state["value_scale"], (start,))

        return jax.lax.fori_loop(0, (replay.size + n - 1) // n, fill_in, jnp.zeros(replay.capacity, jnp.float32))

    def critic_loss(
        self, replay: Replay, returns: ByAge, weights: Tree, state: Tree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Scalar, tuple[Tree, PerSample]]:
        """The mean of (V - G)^2 / 2, in units of `value_scale`."""
        _, value, changed = self.network.apply(weights, state, batch.observation, key)
        error = value - returns[replay.ages_of(batch.indices)] / state["value_scale"]
        return batch.mean(error**2 / 2), (changed, error * state["value_scale"])

    def actor_loss(
        self,
        replay: Replay,
        weight: ByAge,
        clock: Clock,
        weights: Tree,
        state: Tree,
        batch: Batch,
        key: PRNGKeyArray | None,
    ) -> tuple[Scalar, tuple[Tree, None]]:
        parameters, _, changed = self.network.apply(weights, state, batch.observation, key)
        counts = weight[replay.ages_of(batch.indices)]
        losses = imitation_loss(self.network.distribution, parameters, batch.action, counts)
        if self.settings.entropy_weight:
            losses -= value_at(self.settings.entropy_weight, clock) * self.network.distribution.entropy(parameters)
        return batch.mean(losses), (changed, None)

    def fit(
        self, part: str, loss: Loss, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Replay, Metrics]:
        """Trains the actor or the critic. Its loss is measured on one and the same batch before and after."""
        optimizer, (tower, _), settings = self.optimizers[part], _PARTS[part], self.settings
        n_updates = settings.n_actor_updates if part == "actor" else settings.n_critic_updates

        def update(carried: Tree, batch: Batch, key: PRNGKeyArray) -> tuple[Tree, PerSample | None, Metrics]:
            own, tower_state, slots = carried
            state = learner.model_state | {tower: tower_state}
            own, slots, (changed, errors), metrics = optimizer.update(
                own, slots, clock, lambda own: loss(learner.weights | own, state, batch, key)
            )
            return (own, changed[tower], slots), errors, metrics

        start = {name: learner.weights[name] for name in _PARTS[part]}, learner.model_state[tower], learner.slots[part]
        (own, tower_state, slots), replay, metrics = learn_from_batches(update, start, replay, key, clock, n_updates)
        del metrics[N_OPTIMIZER_STEPS.tag]
        trained = learner._replace(
            weights=learner.weights | own,
            model_state=learner.model_state | {tower: tower_state},
            slots=learner.slots | {part: slots},
        )
        batch = replay.sample(jax.random.fold_in(key, n_updates), settings.batch_size, clock)
        pre, post = (loss(each.weights, each.model_state, batch, None)[0] for each in (learner, trained))
        metrics |= {"loss_pre": pre, "loss_post": post, "loss_reduction": (pre - post) / (jnp.abs(pre) + 1e-12)}
        if optimizer.learning_rate is not None:
            metrics["learning_rate"] = value_at(optimizer.learning_rate, clock)
        return trained, replay, {_FIT_METRICS[part][name].tag: value for name, value in metrics.items()}
