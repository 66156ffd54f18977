"""A supervised run's model, loaded for use."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.contract import Tree
from traxel.seeds import derive_key
from traxel.supervised.evaluation import Evaluation
from traxel.supervised.metrics import STOCK_LOSSES, default_metrics
from traxel.supervised.tasks import EvalTask
from traxel.trainer.blueprints import rebuild
from traxel.trainer.checkpoints.encoding import Record
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.devices import Devices
from traxel.trainer.state import Learner
from traxel.trainer.trained import Trained, as_array
from traxel.trainer.trainer import PathLike


class TrainedModel(Trained):
    """Maps a batch of inputs to the model's outputs, in evaluation mode. `load_model` makes one."""

    def __init__(self, record: Record, model: Any = None) -> None:
        self._model, self._example = rebuild(record["blueprint"]["network"], model), record["blueprint"]["example"]
        self._predict = jax.jit(self._infer)
        super().__init__(record, model, lambda key: self._model.init(key, self._example))

    def __call__(self, inputs: Tree) -> Tree:
        return jax.device_get(self._predict(*self._network, self._to_batch(inputs)))

    def apply(self, weights: Mapping[str, Any], inputs: Tree) -> Tree:
        """The pure form, for `jax.grad` and `jax.jit`. Weights that are left out keep their trained values."""
        return self._infer(self._as_tree(weights), self._state, self._to_batch(inputs))

    def evaluate(
        self, labeled_data: Any, metrics: Any = None, batch_size: int = EvalTask.batch_size
    ) -> dict[str, float]:
        """Returns each metric's exact mean, by name. The arguments are those of `EvalTask`.

        By default the metrics are the run's loss, and for a classifier the accuracy.
        """
        if metrics is None:
            if self.settings["loss_fn"] not in STOCK_LOSSES:
                raise UsageError(f"The run's loss, {self.settings['loss_fn']}, is your own. Pass it among `metrics`.")
            metrics = default_metrics(STOCK_LOSSES[self.settings["loss_fn"]])
        devices = Devices()
        evaluation = Evaluation(self._model, EvalTask(labeled_data, metrics, batch_size), devices)
        learner = devices.replicate(Learner(*self._network, ()))
        evaluation.check(learner, self._example, jax.eval_shape(self._infer, *self._network, self._example))
        means = evaluation.run(learner, derive_key(self.settings["random_seed"], "evaluation", self.training_step))
        return {tag.removeprefix("metrics/"): mean for tag, mean in means.items()}

    def _infer(self, weights: Tree, state: Tree, inputs: Tree) -> Tree:
        return self._model.apply(weights, state, inputs, jax.random.key(0), False)[0]

    def _to_batch(self, inputs: Tree) -> Tree:
        structure: Any = jax.tree.structure(self._example)
        try:
            parts = structure.flatten_up_to(inputs)
        except ValueError as error:
            raise UsageError(f"The model takes inputs nested as {jax.tree.map(np.shape, self._example)}.") from error
        leaves = list(map(_conform, jax.tree.leaves(self._example), parts))
        if len(sizes := {leaf.shape[0] for leaf in leaves}) > 1:
            raise UsageError(f"The parts of the inputs must be equally long, but have lengths {sorted(sizes)}.")
        return jax.tree.unflatten(structure, leaves)

    def _example_inputs(self) -> dict[str, Tree]:
        return {"inputs": self._example}

    def _outputs(self, weights: Tree, **inputs: Tree) -> dict[str, Tree]:
        return {"outputs": self._infer(weights, self._state, inputs["inputs"])}


def load_model(path: PathLike, model: Any = None, *, step: int | str = "latest") -> TrainedModel:
    """Returns a supervised run's model. It needs no gin file or data, and writes nothing.

    Args:
      path: A run's folder, a snapshot, a kept checkpoint, or a `model.pkl`.
      model: The network, in place of the stock one or the export that the run stored.
      step: 'latest', 'best', or a step that has a checkpoint or a snapshot.
    """
    record = find_weights(path, step)
    if record["blueprint"]["kind"] != "model":
        raise UsageError(f"{path} holds a policy. Open it with traxel.load_policy.")
    return TrainedModel(record, model)


def _conform(example: Any, given: Any) -> Any:
    wanted = f"The model takes a batch of inputs of shape {example.shape[1:]} and type {example.dtype}"
    try:
        batch = as_array(given)
        with np.errstate(all="ignore"):
            converted = batch.astype(example.dtype)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{wanted}, but got something else ({error}).") from error
    if batch.ndim == 0 or batch.shape[1:] != example.shape[1:]:
        raise UsageError(f"{wanted}, but got shape {batch.shape}. For one example, add a leading axis.")
    if not batch.shape[0]:
        raise UsageError(f"{wanted}, but the batch is empty. Give at least one example.")
    if example.dtype.kind in "biu" and isinstance(batch, np.ndarray) and not np.array_equal(converted, batch):
        raise UsageError(f"{wanted}, but got {batch[converted != batch][0]}. Give them as they were in training.")
    return converted
