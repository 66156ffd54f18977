"""Exact evaluation: one pass that weighs every example once, whatever the batch size or device count."""

import math

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.contract import Model, Tree
from traxel.seeds import KeyData, derive_key
from traxel.supervised import steps
from traxel.supervised.inputs import Batch, Examples
from traxel.supervised.metrics import check_label_range
from traxel.supervised.tasks import EvalTask
from traxel.trainer.devices import Devices, as_key
from traxel.trainer.state import Learner


class Evaluation:
    def __init__(self, model: Model, task: EvalTask, devices: Devices) -> None:
        self._model, self._metrics, self._devices = model, task.metrics, devices
        self._examples = Examples("the evaluation data", task.labeled_data)
        self._batch_size = math.ceil(min(task.batch_size, len(self._examples)) / devices.count) * devices.count
        self._measure = devices.jit(self._measure_on_devices)
        self.tags = [f"metrics/{name}" for name in task.metrics]

    def check(self, shapes: Learner, example: Tree, outputs: Tree) -> None:
        """Refuses data or metrics that do not suit the model, before training rather than after an epoch."""
        given, expected = (jax.tree.map(lambda x: x.shape[1:], tree) for tree in (self._examples.all.inputs, example))
        if given != expected:
            raise UsageError(f"Evaluation inputs have shape {given}, but training inputs have {expected}.")
        self._examples.cast_inputs_like(example)
        jax.eval_shape(self._measure, shapes, next(self._examples.one_pass(self._batch_size)), derive_key(0, "shapes"))
        check_label_range(self._examples, self._metrics.values(), outputs)

    def run(self, learner: Learner, key: KeyData) -> dict[str, float]:
        batches = self._examples.one_pass(self._batch_size)
        measured = jax.device_get([self._measure(learner, batch, key) for batch in batches])
        means = {}
        for name, tag in zip(self._metrics, self.tags, strict=True):
            total, weight = np.array([batch[name] for batch in measured], np.float64).sum(axis=0)
            means[tag] = float(total / weight)
        return means

    def _measure_on_devices(self, learner: Learner, batch: Batch, key: KeyData) -> Tree:
        return steps.measure(self._model, self._metrics, learner, self._devices.split_batch(batch), as_key(key))
