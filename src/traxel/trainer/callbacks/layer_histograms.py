"""Histograms and norms of each layer's weights and gradients, and the values that a model sows."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.capture import GRADIENTS, SOWN, Key
from traxel.jaxboard import SummaryWriter
from traxel.models.model import Tree
from traxel.trainer.callbacks.callback import TrainingStepCallback
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import without_keys
from traxel.trainer.tracking.metrics import Metric

logger = logging.getLogger(__name__)

FOLDER = "layers"
WEIGHTS = "weights"

_DESCRIPTIONS = {
    WEIGHTS: "A histogram of the weights{}.",
    f"{WEIGHTS}_l2": "The norm of the weights{}.",
    GRADIENTS: "A histogram of the gradient of the weights{} in one update, before clipping.",
    f"{GRADIENTS}_l2": "The norm of the gradient of the weights{} in one update, before clipping.",
    SOWN: "What the model sows as{} in one update: a curve for a number, and a histogram for an array.",
}


def layer_metric(kind: str, name: str) -> Metric:
    """Takes the first part of a tag, and the name of an array. Weights that are one bare array have none."""
    description = _DESCRIPTIONS[kind].format(f" {name}".rstrip())
    return Metric(f"{kind}/{name}".removesuffix("/"), description, FOLDER, "last")


def layer_metrics(name: str) -> list[Metric]:
    return [layer_metric(kind, name) for kind in _DESCRIPTIONS]


class LayerHistograms(TrainingStepCallback):
    """What `histograms_every_n` stands for. Each of several tasks, and each phase, has a folder `layers` of its own.

    The weights are those after a step. The gradients and sown values are those of each optimizer's first update in it.
    That step is one of each task in the epoch, a whole epoch in RL, and a phase's first part.
    """

    def __init__(self, every_n: int) -> None:
        super().__init__()
        self._every_n = every_n
        self._prefix: str | None = None  # That of the folder, during a step that is logged.
        self._warnings: set[str] = set()

    def on_run_begin(self, final_step: int) -> None:
        if self.loop.output_dir is None:
            self._warn("histograms_every_n has nowhere to write. Give the trainer an output_dir.")

    def on_step_begin(self, step: int) -> None:
        if self._is_due(self.loop.epoch + 1):
            self._begin(self.loop.task_to_log)

    def on_step_end(self, step: int) -> None:
        if self._prefix is not None:
            # Where there are phases, they may do all the learning.
            self._end(step, self.loop.learner.weights, must_learn=not self.loop.phase_steps)

    def on_part_begin(self, phase: Any) -> None:
        epoch = phase.beginning_epoch(self.loop.epoch)
        if epoch and self._is_due(epoch):
            self._begin(f"{phase.name}/")

    def on_part_end(self, phase: Any) -> None:
        if self._prefix is not None:
            self._end(phase.step, phase.trained(self.loop.learner).weights, must_learn=True)

    def on_run_end(self) -> None:
        self._prefix = None
        self.loop.devices.capture.stop()

    def _is_due(self, epoch: int) -> bool:
        return epoch % self._every_n == 0 and self.loop.output_dir is not None

    def _begin(self, prefix: str | None) -> None:
        self._prefix, self.loop.devices.capture.is_on = prefix, prefix is not None

    def _end(self, step: int, tree: Tree, must_learn: bool) -> None:
        writer, self._prefix = self.loop.writer(f"{self._prefix}{FOLDER}"), None
        capture, weights = self.loop.devices.capture.stop(), without_keys(tree)
        for obstacle in capture.obstacles:
            self._warn(f"histograms_every_n leaves out gradients and sown values, because {obstacle}.")
        if must_learn and not (capture.obstacles or any(key.kind == GRADIENTS for key in capture.offered)):
            self._warn(
                "histograms_every_n finds no gradients, and logs the weights alone. It sees those that pass through "
                "Traxel's Optimizer, in a function that the trainer's devices.jit has compiled. "
                "Write any others with the histograms of the trainer's writer."
            )
        offered: dict[tuple[str, str], Any] = {}
        for key, arrays in capture.arrays.items():
            names = self._among(weights, key) if key.kind == GRADIENTS else key.names
            offered = {(key.kind, name): array for name, array in zip(names, arrays, strict=False)} | offered
        for name, array in weights.items():  # One at a time, since they may be large.
            _write(writer, WEIGHTS, name, hosts.fetch(array), step)
        for (kind, name), array in offered.items():
            _write(writer, kind, name, array, step)

    def _among(self, weights: Mapping[str, Any], key: Key) -> tuple[str, ...]:
        """Returns the gradients' whole names. An optimizer may get one part of the weights, or arrays beside them."""

        def with_prefix(prefix: str) -> tuple[str, ...]:
            return tuple("/".join(filter(None, (prefix, name))) for name in key.names)

        def fits(names: tuple[str, ...]) -> bool:
            pairs = zip(names, key.shapes, strict=True)
            return all(name in weights and np.shape(weights[name]) == shape for name, shape in pairs)

        if fits(key.names):
            return key.names
        prefixes = {"/".join(name.split("/")[: depth + 1]) for name in weights for depth in range(name.count("/") + 1)}
        places = sorted(prefix for prefix in prefixes if fits(with_prefix(prefix)))
        if len(places) > 1:
            self._warn(
                f"histograms_every_n leaves out gradients that could be those of {' or '.join(places)}. "
                "Give the optimizer each part under its name, as in {name: weights[name]}."
            )
            return ()
        return with_prefix(places[0]) if places else key.names

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)


def _write(writer: SummaryWriter, kind: str, name: str, array: npt.NDArray[Any], step: int) -> None:
    def described(kind: str) -> str:
        metric = layer_metric(kind, name)
        writer.describe(metric.tag, metric.description)
        return metric.tag

    # In 64 bits no square overflows.
    values = np.asarray(np.abs(array) if np.iscomplexobj(array) else array, np.float64)
    if kind == SOWN and not values.ndim:
        writer.scalar(described(kind), values, step)
        return
    writer.histogram(described(kind), values, step=step)
    if kind != SOWN:
        writer.scalar(described(f"{kind}_l2"), np.linalg.norm(values.ravel()), step)
