"""The pure functions of supervised training."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from traxel._xla.cpu_rewrites import rewritten_for_cpu
from traxel.models.model import Model, Tree
from traxel.supervised.class_weights import weighted_by_class
from traxel.supervised.data.batch import Batch
from traxel.supervised.metrics.per_example import MetricFn, weighted_rows, weighted_total, whole_set_score
from traxel.supervised.tasks import TrainTask
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric

BATCH_LOSS = Metric("training/loss", "The loss of the latest batch.", reduction="last", must_be_finite=True)
GRADIENTS_L2 = Metric("training/gradients_l2", "The norm of the latest gradient, before clipping.", reduction="last")


class Tally(NamedTuple):
    """What a task has seen in the epoch that began at `epoch_start`. It stays on the device until it is reported."""

    epoch_start: Array
    loss_total: Array
    weight_total: Array
    latest: dict[str, Array]
    first_non_finite_step: Array  # 0 while every loss was finite.

    @property
    def logged_fields(self) -> tuple[str, ...]:
        return ("latest",)


class _Pass(NamedTuple):
    model_state: Tree
    loss_total: Array
    weight_total: Array


@dataclasses.dataclass(frozen=True)
class Descent:
    """One task's update. Its `Learner` holds only that task's slots and tally."""

    model: Model
    task: TrainTask
    optimizer: Optimizer
    devices: Devices
    epoch_length: int
    class_weights: Sequence[float] = ()

    def empty_tally(self) -> Tally:
        zero = jnp.zeros((), jnp.float32)
        latest = {BATCH_LOSS.tag: zero, GRADIENTS_L2.tag: zero, **self.optimizer.rate_metrics(Clock(zero))}
        return Tally(jnp.int32(-1), zero, zero, latest, jnp.int32(0))

    def update(self, learner: Learner, batch: Batch, key: PRNGKeyArray, step: Array, clock: Clock) -> Learner:
        """Takes one step on sum(weight x loss) / sum(weight). `step` counts the updates before this one."""

        def mean_loss(weights: Tree) -> tuple[Array, _Pass]:
            total, seen = self._total_loss(weights, learner.model_state, batch, key)
            return total / _divisor(seen), seen

        def in_parts(weights: Tree) -> Tree:
            return self._differentiate_in_parts(weights, learner.model_state, batch, key)

        weights, slots, seen, metrics = self.optimizer.update(
            learner.weights, learner.slots, clock, mean_loss, in_parts if self.task.n_microbatches > 1 else None
        )
        return Learner(weights, seen.model_state, slots, self._count(learner.extras, seen, metrics, step, clock))

    def _total_loss(self, weights: Tree, model_state: Tree, batch: Batch, key: PRNGKeyArray) -> tuple[Array, _Pass]:
        inputs, targets, example_weights = self.devices.split_batch(batch)
        if self.task.compute_dtype != "float32":
            weights, inputs = _cast_floats((weights, inputs), self.task.compute_dtype)
        outputs, new_state = self.model.apply(weights, model_state, inputs, key, True)
        if self.task.compute_dtype != "float32":
            outputs, new_state = _cast_floats(outputs, "float32"), optax.tree.cast_like(new_state, model_state)
        if self.class_weights:
            example_weights = weighted_by_class(self.class_weights, outputs, targets, example_weights)
        total, weight = weighted_total("loss_fn", self.task.loss_fn, outputs, targets, example_weights)
        return total, _Pass(new_state, total, weight)

    def _differentiate_in_parts(self, weights: Tree, model_state: Tree, batch: Batch, key: PRNGKeyArray) -> Tree:
        """Divides only at the end, so that parts with more padding count for less."""

        def add_part(sums: tuple[Tree, _Pass], part: tuple[Batch, PRNGKeyArray]) -> tuple[tuple[Tree, _Pass], None]:
            gradients, before = sums
            differentiate = jax.grad(lambda at: self._total_loss(at, before.model_state, *part), has_aux=True)
            more, seen = rewritten_for_cpu(differentiate, is_looped=True)(weights)
            totals = before.loss_total + seen.loss_total, before.weight_total + seen.weight_total
            return (optax.tree.add(gradients, more), _Pass(seen.model_state, *totals)), None

        n = self.task.n_microbatches
        parts = jax.tree.map(lambda leaf: leaf.reshape(n, -1, *leaf.shape[1:]), batch), jax.random.split(key, n)
        nothing = optax.tree.zeros_like(weights), _Pass(model_state, jnp.float32(0), jnp.float32(0))
        (gradients, seen), _ = jax.lax.scan(add_part, nothing, parts)
        mean_gradients = jax.tree.map(lambda total: (total / _divisor(seen)).astype(total.dtype), gradients)
        return (seen.loss_total / _divisor(seen), seen), mean_gradients

    def _count(self, tally: Tally, seen: _Pass, metrics: Mapping[str, Array], step: Array, clock: Clock) -> Tally:
        epoch_start = step - step % self.epoch_length
        goes_on = tally.epoch_start == epoch_start
        latest = {BATCH_LOSS.tag: metrics["loss"], GRADIENTS_L2.tag: metrics["gradients_l2"]}
        is_first_failure = (tally.first_non_finite_step == 0) & ~jnp.isfinite(metrics["loss"])
        return Tally(
            epoch_start,
            jnp.where(goes_on, tally.loss_total, 0) + seen.loss_total,
            jnp.where(goes_on, tally.weight_total, 0) + seen.weight_total,
            _cast_floats(latest, "float32") | self.optimizer.rate_metrics(clock.after(1)),
            jnp.where(is_first_failure, step + 1, tally.first_non_finite_step),
        )


def measure(
    model: Model, metrics: Mapping[str, MetricFn], learner: Learner, batch: Batch, key: PRNGKeyArray
) -> dict[str, Sequence[Array]]:
    """Returns each metric's weighted total and total weight over a batch; or its rows, if it needs the whole set."""
    outputs, _ = model.apply(learner.weights, learner.model_state, batch.inputs, key, False)
    return {
        name: (weighted_rows if whole_set_score(metric) else weighted_total)(
            f"The metric {name!r}", metric, outputs, batch.targets, batch.weights
        )
        for name, metric in metrics.items()
    }


def _divisor(seen: _Pass) -> Array:
    return jnp.where(seen.weight_total > 0, seen.weight_total, 1)


def _cast_floats(tree: Tree, dtype: str) -> Tree:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree)
