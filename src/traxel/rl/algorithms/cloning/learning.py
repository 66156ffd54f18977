"""Behaviour cloning: the policy learns to take the actions of a dataset. As pure functions."""

import dataclasses
from typing import Any

from jaxtyping import Array, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.algorithms.updates import learn_from_batches
from traxel.rl.networks.distributions import Distribution
from traxel.rl.networks.kinds import PolicyAlone
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.tracking.metrics import GRADIENTS_L2, N_OPTIMIZER_STEPS
from traxel.rl.types import Metrics, PerSample, ReplayAlgorithm
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock, Scalar
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import LEARNING_RATE

_OVERSHOOT_WEIGHT = 10.0

METRICS = (
    CLONING_LOSS := Metric(
        "train/cloning_loss",
        "The mean of -log p(recorded action), plus a penalty for a mean beyond a Box's bounds.",
        must_be_finite=True,
        headline="loss/train",
    ),
    LEARNING_RATE,
    GRADIENTS_L2,
    N_OPTIMIZER_STEPS,
)


def imitation_loss(distribution: Distribution, parameters: Array, sample: Array, weight: Any) -> PerSample:
    """-weight x log p(sample). A Gaussian's mean also pays for leaving the bounds, beyond which nothing changes."""
    return -weight * distribution.log_prob(parameters, sample) + _OVERSHOOT_WEIGHT * distribution.overshoot(parameters)


@dataclasses.dataclass(frozen=True)
class CloningLearning:
    network: PolicyAlone
    optimizer: Optimizer
    n_updates: int

    def algorithm(self) -> ReplayAlgorithm:
        return ReplayAlgorithm(self.init, self.network.actor(), self.network.observe, self.learn)

    def init(self, key: PRNGKeyArray) -> Learner:
        weights, model_state = self.network.init(key)
        return Learner(weights, model_state, self.optimizer.init(weights))

    def learn(
        self, learner: Learner, replay: Replay, key: PRNGKeyArray, clock: Clock
    ) -> tuple[Learner, Replay, Metrics]:
        def update(learner: Learner, batch: Batch, key: PRNGKeyArray) -> tuple[Learner, PerSample, Metrics]:
            def loss(weights: Tree) -> tuple[Scalar, Tree]:
                parameters, _, state = self.network.apply(weights, learner.model_state, batch.observation, key)
                losses = imitation_loss(self.network.distribution, parameters, batch.action, 1)
                return batch.mean(losses), (state, losses)

            weights, slots, (state, losses), own = self.optimizer.update(learner.weights, learner.slots, clock, loss)
            metrics = {CLONING_LOSS.tag: own["loss"], GRADIENTS_L2.tag: own["gradients_l2"]}
            return Learner(weights, state, slots), losses, metrics

        learner, replay, metrics = learn_from_batches(update, learner, replay, key, clock, self.n_updates)
        return learner, replay, metrics | self.optimizer.rate_metrics(clock.after(self.n_updates))
