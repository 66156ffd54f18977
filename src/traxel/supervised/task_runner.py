"""A training task at work: its data, optimizer and compiled update."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from traxel._xla.options import large_network_options
from traxel.errors import UsageError, non_finite_error
from traxel.models.adapters import as_model
from traxel.seeds import KeyData, derive_key, derive_seed
from traxel.settings.flat import flat_values
from traxel.supervised.class_weights import balanced
from traxel.supervised.data.batch import Batch
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.data.feed import Feed, augmented, check_batches_fit
from traxel.supervised.metrics.whole_set import precision
from traxel.supervised.model_check import ModelCheck
from traxel.supervised.sizes import batch_shapes, check_call_fits
from traxel.supervised.steps import BATCH_LOSS, GRADIENTS_L2, Descent, Tally
from traxel.supervised.tasks import TrainTask
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.optimizer import DEFAULT_LEARNING_RATE, Optimizer
from traxel.trainer.schedules.scheduled import Clock, ScheduledValue, is_constant, value_at
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import LOSS
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import LEARNING_RATE, UPDATES_PER_SECOND

METRICS = (
    MEAN_LOSS := Metric(LOSS, "The mean loss over the epoch's batches.", must_be_finite=True),
    WEIGHTS_L2 := Metric("training/weights_l2", "The norm of all weights.", reduction="last"),
    BATCH_LOSS,
    GRADIENTS_L2,
    LEARNING_RATE,
    UPDATES_PER_SECOND,
)


class TaskRunner:
    """Works on a `Learner` whose slots and extras are tuples, with this task's at `index`."""

    def __init__(
        self,
        index: int,
        prefix: str,
        task: TrainTask,
        examples: Examples,
        module: Any,
        devices: Devices,
        epoch_length: int,
    ) -> None:
        self._index, self.prefix, self.task, self._devices = index, prefix, task, devices
        if task.batch_size % (n_parts := devices.count * task.n_microbatches):
            raise UsageError(
                f"batch_size {task.batch_size} does not divide over {devices.count} devices and "
                f"{task.n_microbatches} microbatches. Use a multiple of {n_parts}, or set n_devices."
            )
        self.examples = examples
        self.optimizer = Optimizer(
            task.optimizer,
            task.learning_rate,
            DEFAULT_LEARNING_RATE,
            task.max_gradient_norm,
            frozen_weights=task.frozen_weights,
        )
        self.descent = Descent(as_model(module, task.frozen_weights), task, self.optimizer, devices, epoch_length)
        self._update = devices.jit(
            self._update_with_key_data, donate_argnums=0, compiler_options=large_network_options()
        )
        self._feed: Feed | None = None

    @property
    def settings(self) -> dict[str, Any]:
        own = {
            name: value
            for name, value in flat_values(self.task).items()
            if name not in ("labeled_data", "export_prefix")
        }
        own |= {"learning_rate": self.optimizer.learning_rate, "n_examples": self.examples.n_examples}
        own |= self.examples.pipeline.choices()
        return {f"{self.prefix}{name}": value for name, value in own.items()}

    @property
    def folder(self) -> str:
        return f"{self.prefix}train"

    @property
    def metrics(self) -> list[Metric]:
        return [dataclasses.replace(metric, mode=self.folder) for metric in METRICS]

    @property
    def position(self) -> int:
        return self._feed.position if self._feed else 0

    def check(self, model_check: ModelCheck, shapes: Learner) -> None:
        size, examples = self.task.batch_size, self.examples
        check_batches_fit(examples, size, self._devices.own_rows(size))
        what = f"An update with batch_size={size:,} and n_microbatches={self.task.n_microbatches:,}"
        with examples.suspecting_batches():
            # The labels must then be classes, as for `precision`, whatever the loss.
            model_check.hold(examples, [self.task.loss_fn, *([precision] if self.task.class_weights else [])], shapes)
            if weights := self.task.class_weights:
                if weights == "balanced":
                    weights = balanced(examples, jax.eval_shape(model_check.predict, shapes, examples.first.inputs))
                self.descent = dataclasses.replace(self.descent, class_weights=weights)
            batch = examples.first
            if examples.pipeline.augment:
                batch = augmented(examples, jax.tree.map(lambda leaf: leaf.repeat(size, axis=0), batch), 0, 0)
            moment = derive_key(0, "shapes"), np.int32(0), Clock(np.float32(0))
            with model_check.wording_failures(examples):
                traced = self._update.trace(self._own(shapes), batch_shapes(batch, size), *moment)
        check_call_fits(what, traced, self._devices, "Lower the first, or raise the second.")

    def start(self, seed: int, position: int) -> None:
        self.close()
        self._feed = Feed(
            self.examples,
            self.task.batch_size,
            derive_seed(seed, "task", self._index),
            position,
            self._devices.own_rows(self.task.batch_size),
        )

    def close(self) -> None:
        if self._feed:
            self._feed.close()

    def update(self, learner: Learner, key: KeyData, step: int, clock: Clock) -> Learner:
        assert self._feed
        new = self._update(self._own(learner), self._devices.join_rows(self._feed.take()), key, np.int32(step), clock)
        slots, extras = list(learner.slots), list(learner.extras)
        slots[self._index], extras[self._index] = new.slots, new.extras
        return Learner(new.weights, new.model_state, tuple(slots), tuple(extras))

    def report(self, tally: Tally, epoch_start: int) -> dict[str, float]:
        """Returns nothing if the task had no turn in that epoch. Raises if it has ever gone wrong."""
        if tally.first_non_finite_step:
            raise non_finite_error(
                f"the {self.prefix}loss",
                int(tally.first_non_finite_step),
                "Try a lower learning rate, and check that the targets suit the loss.",
            )
        if tally.epoch_start != epoch_start:
            return {}
        mean = {MEAN_LOSS.tag: float(tally.loss_total / tally.weight_total)} if tally.weight_total else {}
        return mean | {tag: float(value) for tag, value in tally.latest.items()}

    def _own(self, learner: Learner) -> Learner:
        return Learner(learner.weights, learner.model_state, learner.slots[self._index], learner.extras[self._index])

    def _update_with_key_data(self, learner: Learner, batch: Batch, key: KeyData, step: Array, clock: Clock) -> Learner:
        return self.descent.update(learner, batch, as_key(key), step, clock)


def largest_rate(runners: Sequence[TaskRunner]) -> ScheduledValue | None:
    """A run learns while any task does. Returns None if some task's rate is constant, or its optimizer's own."""
    rates: list[Any] = [runner.optimizer.learning_rate for runner in runners]
    if any(map(is_constant, rates)):
        return None
    return rates[0] if len(rates) == 1 else lambda step: jnp.stack([value_at(r, Clock(step)) for r in rates]).max()


def named_data(purpose: str, prefix: str) -> str:
    return f"the {purpose} data" + (f" of task {prefix.removesuffix('/')}" if prefix else "")
