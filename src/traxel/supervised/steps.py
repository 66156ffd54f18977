"""The pure functions of supervised training."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from traxel.models.contract import Model, Tree
from traxel.supervised.inputs import Batch
from traxel.supervised.metrics import Metric, weighted_total
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.state import Learner


class Tally(NamedTuple):
    """What the current epoch has seen. It stays on the device until it is reported."""

    loss_total: Array
    weight_total: Array
    latest: dict[str, Array]
    first_non_finite_step: Array  # 0 while every loss was finite.


def init_learner(model: Model, optimizer: Optimizer, key: PRNGKeyArray, inputs: Tree) -> Learner:
    weights, model_state = model.init(key, inputs)
    zero = jnp.zeros((), jnp.float32)
    latest = {"training/gradients_l2": zero, **optimizer.rate_metrics(zero)}
    return Learner(weights, model_state, optimizer.init(weights), Tally(zero, zero, latest, jnp.int32(0)))


def update(
    model: Model,
    optimizer: Optimizer,
    loss_fn: Metric,
    learner: Learner,
    batch: Batch,
    key: PRNGKeyArray,
    step: Array,
    starts_epoch: Array,
) -> Learner:
    """Takes one step on sum(weight x loss) / sum(weight). `step` counts the updates before this one."""

    def mean_loss(weights: Tree) -> tuple[Array, tuple[Tree, Array, Array]]:
        outputs, model_state = model.apply(weights, learner.model_state, batch.inputs, key, True)
        losses = loss_fn(outputs, jnp.asarray(batch.targets))
        total, weight = weighted_total("loss_fn", losses, jnp.asarray(batch.weights))
        return total / jnp.where(weight > 0, weight, 1), (model_state, total, weight)

    weights, slots, (model_state, total, weight), metrics = optimizer.update(
        learner.weights, learner.slots, step.astype(jnp.float32), mean_loss
    )
    tally: Tally = learner.extras
    is_first_failure = (tally.first_non_finite_step == 0) & ~jnp.isfinite(metrics["loss"])
    tally = Tally(
        jnp.where(starts_epoch, 0, tally.loss_total) + total.astype(jnp.float32),
        jnp.where(starts_epoch, 0, tally.weight_total) + weight,
        {
            "training/gradients_l2": metrics["gradients_l2"].astype(jnp.float32),
            **optimizer.rate_metrics((step + 1).astype(jnp.float32)),
        },
        jnp.where(is_first_failure, step + 1, tally.first_non_finite_step),
    )
    return Learner(weights, model_state, slots, tally)


def measure(
    model: Model, metrics: Mapping[str, Metric], learner: Learner, batch: Batch, key: PRNGKeyArray
) -> dict[str, tuple[Array, Array]]:
    """Returns each metric's weighted total and total weight over a batch."""
    outputs, _ = model.apply(learner.weights, learner.model_state, batch.inputs, key, False)
    targets, weights = jnp.asarray(batch.targets), jnp.asarray(batch.weights)
    return {
        name: weighted_total(f"The metric {name!r}", metric(outputs, targets), weights)
        for name, metric in metrics.items()
    }
