"""Proximal policy optimization (Schulman et al., 2017), as pure functions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.algorithms.ppo.settings import PPOSettings
from traxel.rl.algorithms.returns import explained_variance, generalized_advantage
from traxel.rl.algorithms.shuffling import random_orders
from traxel.rl.networks.base import Outputs
from traxel.rl.networks.distributions import Distribution
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.rl.networks.normalization import RewardScale
from traxel.rl.tracking.metrics import GRADIENTS_L2, N_OPTIMIZER_STEPS
from traxel.rl.types import Algorithm, Metrics, PerSample, Rollout, in_a_row, valid_mean, valid_rows, valid_std
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar, value_at
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import LEARNING_RATE

_KL_TOLERANCE = 1.5

METRICS = (
    PPO_LOSS := Metric("train/ppo_loss", "The clipped objective, negated.", must_be_finite=True),
    VALUE_LOSS := Metric("train/value_loss", "The squared error of the value.", must_be_finite=True),
    ENTROPY := Metric("train/entropy", "The entropy of the policy's distribution."),
    COMBINED_LOSS := Metric(
        "train/combined_loss", "The PPO loss + weight x value loss - weight x entropy.", must_be_finite=True
    ),
    APPROX_KL := Metric("train/approx_kl", "The mean of ratio - 1 - log ratio, which estimates KL(old, new)."),
    CLIP_FRACTION := Metric("train/clip_fraction", "The share of probability ratios beyond the clip."),
    ADVANTAGE_MEAN := Metric("train/advantage_mean", "The mean of the rollout's advantages, before normalizing."),
    ADVANTAGE_STD := Metric("train/advantage_std", "The standard deviation of the rollout's advantages."),
    EXPLAINED_VARIANCE := Metric(
        "train/explained_variance", "The share of the value targets' variance that the old values explain; 1 is best."
    ),
    CLIP_EPSILON := Metric("training/clip_epsilon", "The value of clip_epsilon.", reduction="last"),
    ENTROPY_WEIGHT := Metric("training/entropy_weight", "The weight of the entropy bonus.", reduction="last"),
    LEARNING_RATE,
    GRADIENTS_L2,
    N_OPTIMIZER_STEPS,
)


class Samples(NamedTuple):
    """Transitions in a row, with what the collecting policy made of them. `columns` is for a policy with memory."""

    observation: Tree
    action: Array
    old_log_prob: PerSample
    old_value: PerSample
    advantage: PerSample
    columns: Tree = ()
    valid: Tree = ()


class Minibatch(NamedTuple):
    """What `PPO.extra_losses` gets. Each array has one entry for each step along its first axis.

    Attributes:
      weights (pytree): The weights that the gradient is taken of.
      distribution: The policy's family of distributions, with `log_prob` and `entropy`.
      parameters: The distribution's parameters at each step, such as logits, by these weights.
      value: The value at each step, by these weights.
      observation (pytree): The latest raw observation.
      allowed: The action mask, or None. A forbidden logit is -1e30, so select by the mask before you square one.
      action: The action as it was sampled.
      log_ratio: The action's log-probability now, less that when it was taken.
      advantage: The advantage, before it is normalized.
      key (random key): A key for any randomness.
      clock: What `value_at` needs to read a schedule.
    """

    weights: Tree
    distribution: Distribution
    parameters: Array
    value: PerSample
    observation: Tree
    allowed: Array | None
    action: Array
    log_ratio: PerSample
    advantage: PerSample
    key: PRNGKeyArray
    clock: Clock


ExtraLosses = Callable[[Minibatch], Mapping[str, Scalar]]


def clipped_objective(ratio: PerSample, advantage: PerSample, epsilon: Scalar) -> PerSample:
    """min(ratio A, clip(ratio, 1 - epsilon, 1 + epsilon) A)"""
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - epsilon, 1 + epsilon) * advantage)


def value_error(value: PerSample, old_value: PerSample, target: PerSample, clip: float | None) -> PerSample:
    """(V - target)^2, or the larger of that and the same with V held within `clip` of the old value."""
    if clip is None:
        return (value - target) ** 2
    held = old_value + jnp.clip(value - old_value, -clip, clip)
    return jnp.maximum((value - target) ** 2, (held - target) ** 2)


def next_values(value_of: Callable[[Tree], Array], rollout: Rollout, next_windows: Tree, value: Array) -> Array:
    """V(next observation), as [time, env], wherever the task has not ended.

    That is mostly the next step's value. The network runs only at the last step, and where the next is no sequel.
    """
    is_cut = rollout.truncated[:-1]
    for pair in zip(*map(jax.tree.leaves, (rollout.next_observation, rollout.observation)), strict=True):
        reached, seen = (leaf.reshape(*value.shape, -1) for leaf in pair)
        is_cut |= (reached[:-1] != seen[1:]).any(axis=2)
    is_due = jnp.append((is_cut & ~rollout.terminated[:-1]).any(axis=1), True)

    def fill_in(carried: tuple[Array, Array]) -> tuple[Array, Array]:
        values, is_due = carried
        time = is_due.argmax()
        row = value_of(jax.tree.map(lambda leaf: leaf[time], next_windows))
        return values.at[time].set(row), is_due.at[time].set(False)

    return jax.lax.while_loop(lambda carried: carried[1].any(), fill_in, (jnp.roll(value, -1, axis=0), is_due))[0]


@dataclasses.dataclass(frozen=True)
class PPOLearning:
    """Binds PPO's functions to a network, an optimizer and settings whose `batch_size` is set."""

    network: PolicyAndValue
    optimizer: Optimizer
    settings: PPOSettings
    n_envs: int
    extra_losses: ExtraLosses | None = None

    def algorithm(self) -> Algorithm:
        return Algorithm(self.init, self.network.actor(), self.learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, model_state = self.network.init(key)
        extras = {"reward_scale": RewardScale.empty(self.n_envs)} if self.settings.normalize_rewards else {}
        return Learner(weights, model_state, self.optimizer.init(weights), extras)

    def learn(self, learner: Learner, rollout: Rollout, key: PRNGKeyArray, clock: Clock) -> tuple[Learner, Metrics]:
        value_scale, valid = jnp.ones((), jnp.float32), in_a_row(rollout.valid)
        if self.settings.normalize_rewards:
            done = rollout.terminated | rollout.truncated
            scale = learner.extras["reward_scale"].including(rollout.reward, done, self.settings.gamma, valid)
            learner = learner._replace(extras={"reward_scale": scale})
            rollout, value_scale = rollout._replace(reward=scale.scale(rollout.reward)), scale.unit
        samples = self.score(learner, rollout)._replace(valid=valid)
        learner, metrics = self.optimize(learner, samples, key, clock)
        # The statistics move last, so that the updates start from exactly the policy that collected.
        model_state = self.network.observe(learner.model_state, in_a_row(rollout.observation))
        learner = learner._replace(model_state=model_state | {"value_scale": value_scale})
        old_value, advantage = valid_rows((samples.old_value, samples.advantage), valid)
        later = clock.after(rollout.reward.size)
        return learner, {
            **metrics,
            **self.optimizer.rate_metrics(later),
            CLIP_EPSILON.tag: value_at(self.settings.clip_epsilon, later),
            ENTROPY_WEIGHT.tag: value_at(self.settings.entropy_weight, later),
            ADVANTAGE_MEAN.tag: valid_mean(samples.advantage, valid),
            ADVANTAGE_STD.tag: valid_std(samples.advantage, valid),
            EXPLAINED_VARIANCE.tag: explained_variance(old_value, old_value + advantage),
        }

    def score(self, learner: Learner, rollout: Rollout) -> Samples:
        """Computes log-probabilities and values in one batch, which is cheaper than while acting."""
        steps = self.network.in_windows(rollout)
        flat: Rollout = in_a_row(steps)
        apply = functools.partial(self.network.apply, learner.weights, learner.model_state)
        outputs = apply(flat.observation)
        value = outputs.value.reshape(rollout.reward.shape)
        next_value = next_values(lambda windows: apply(windows).value, rollout, steps.next_observation, value)
        advantage = self.advantage(rollout, outputs.value, next_value)
        acted = self.network.apply(*rollout.collected_by, flat.observation) if rollout.collected_by else outputs  # type: ignore[call-arg]
        log_prob = self.network.distribution.log_prob(acted.parameters, flat.action)
        return Samples(flat.observation, flat.action, log_prob, outputs.value, advantage)

    def advantage(self, rollout: Rollout, value: Array, next_value: Array) -> PerSample:
        return generalized_advantage(
            rollout.reward,
            value.reshape(rollout.reward.shape),
            next_value.reshape(rollout.reward.shape),
            rollout.terminated,
            rollout.truncated,
            self.settings.gamma,
            self.settings.lambda_,
        ).ravel()

    def minibatches(self, key: PRNGKeyArray, samples: Samples) -> Array:
        """Returns a row of indices for each update."""
        return random_orders(key, self.settings.n_passes, len(samples.advantage)).reshape(-1, self.settings.batch_size)

    def take(self, samples: Samples, indices: Array) -> Samples:
        return jax.tree.map(lambda leaf: leaf[indices], samples)

    def latest(self, observations: Tree) -> Tree:
        """Takes those of `Samples`."""
        return self.network.history.latest(observations)

    def forward(self, weights: Tree, model_state: Tree, batch: Samples, key: PRNGKeyArray) -> Outputs:
        return self.network.apply(weights, model_state, batch.observation, key)

    def loss(
        self, weights: Tree, model_state: Tree, batch: Samples, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Scalar, tuple[Tree, Metrics]]:
        """-objective + value_weight x value error - entropy_weight x entropy, each a mean over the valid steps."""
        settings, distribution = self.settings, self.network.distribution
        mean = functools.partial(valid_mean, valid=batch.valid)
        outputs = self.forward(weights, model_state, batch, key)
        log_ratio = distribution.log_prob(outputs.parameters, batch.action) - batch.old_log_prob
        ratio, epsilon = jnp.exp(log_ratio), value_at(settings.clip_epsilon, clock)
        advantage, target = batch.advantage, batch.old_value + batch.advantage
        if settings.normalize_advantages:
            advantage = (advantage - mean(advantage)) / (valid_std(advantage, batch.valid) + 1e-8)
        policy_loss = -mean(clipped_objective(ratio, advantage, epsilon))
        value_loss = mean(value_error(outputs.value, batch.old_value, target, settings.value_clip))
        entropy = mean(distribution.entropy(outputs.parameters))
        loss = policy_loss + settings.value_weight * value_loss - value_at(settings.entropy_weight, clock) * entropy
        metrics = {
            PPO_LOSS.tag: policy_loss,
            VALUE_LOSS.tag: value_loss,
            ENTROPY.tag: entropy,
            # An unbiased estimate of KL(old || new) that is never negative.
            APPROX_KL.tag: mean(ratio - 1 - log_ratio),
            CLIP_FRACTION.tag: mean(jnp.abs(ratio - 1) > epsilon),
        }
        if self.extra_losses:
            seen, mask = masks.split(self.network.observation_space, self.latest(batch.observation))
            allowed = None if mask is None else mask != 0
            steps = outputs.parameters, outputs.value, seen, allowed, batch.action, log_ratio, batch.advantage
            given = weights, distribution, *valid_rows(steps, batch.valid), jax.random.fold_in(key, 1 << 16), clock
            terms = self.extra_losses(Minibatch._make(given))
            loss, metrics = sum(_checked(terms).values(), loss), metrics | dict(terms)
        return loss, (outputs.model_state, metrics)

    def update(self, learner: Learner, batch: Samples, key: PRNGKeyArray, clock: Clock) -> tuple[Learner, Metrics]:
        loss = functools.partial(self.loss, model_state=learner.model_state, batch=batch, key=key, clock=clock)
        weights, slots, (model_state, metrics), own = self.optimizer.update(learner.weights, learner.slots, clock, loss)
        metrics |= {COMBINED_LOSS.tag: own["loss"], GRADIENTS_L2.tag: own["gradients_l2"]}
        return learner._replace(weights=weights, model_state=model_state, slots=slots), metrics

    def optimize(self, learner: Learner, samples: Samples, key: PRNGKeyArray, clock: Clock) -> tuple[Learner, Metrics]:
        """Makes the passes over shuffled minibatches. The metrics are means over the minibatches seen."""
        shuffle_key, dropout_key = jax.random.split(key)
        minibatches = self.minibatches(shuffle_key, samples)

        def try_update(learner: Learner, index: Array) -> tuple[Learner, Metrics, Array]:
            batch = self.take(samples, minibatches[index])
            updated, metrics = self.update(learner, batch, jax.random.fold_in(dropout_key, index), clock)
            if self.settings.target_kl is None:
                return updated, metrics, jnp.bool_(False)
            is_too_far = metrics[APPROX_KL.tag] > _KL_TOLERANCE * self.settings.target_kl
            return optax.tree.where(is_too_far, learner, updated), metrics, is_too_far

        def advance(progress: _Progress) -> _Progress:
            learner, metrics, is_too_far = try_update(progress.learner, progress.n_seen)
            return _Progress(learner, optax.tree.add(progress.totals, metrics), progress.n_seen + 1, is_too_far)

        zeros = optax.tree.zeros_like(jax.eval_shape(try_update, learner, jnp.int32(0))[1])
        end = jax.lax.while_loop(
            lambda progress: (progress.n_seen < len(minibatches)) & ~progress.has_stopped,
            advance,
            _Progress(learner, zeros, jnp.int32(0), jnp.bool_(False)),
        )
        means = {tag: total / end.n_seen for tag, total in end.totals.items()}
        return end.learner, means | {N_OPTIMIZER_STEPS.tag: end.n_seen - end.has_stopped}


def _checked(terms: Mapping[str, Scalar]) -> Mapping[str, Scalar]:
    if not isinstance(terms, Mapping):
        raise UsageError("extra_losses must return a dict from tags to terms, such as {'train/my_loss': term}.")
    for tag, term in terms.items():
        if jnp.shape(term):
            raise UsageError(f"extra_losses gives {tag} the shape {jnp.shape(term)}. Return one number: a mean.")
        if any(tag == metric.tag for metric in METRICS):
            raise UsageError(f"extra_losses returns {tag}, which is one of PPO's own tags. Choose another.")
    return terms


class _Progress(NamedTuple):
    learner: Learner
    totals: Metrics
    n_seen: Array
    has_stopped: Array
