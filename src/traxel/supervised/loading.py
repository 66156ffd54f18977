"""Loads a supervised run's model for use."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.blueprints import rebuild
from traxel.models.contract import Tree
from traxel.trainer.checkpoints.reading import read_checkpoint
from traxel.trainer.restoring import restore_for_inference
from traxel.trainer.trainer import PathLike


def load_model(path: PathLike, model: Any = None) -> Callable[[Tree], Tree]:
    """Returns a run's model as a function from a batch of inputs to its outputs, in evaluation mode.

    Args:
      path: A run's folder, a kept checkpoint's folder, or a `model.pkl`.
      model: The network, needed only if it is not a stock one.
    """
    record = read_checkpoint(path)
    blueprint = record["blueprint"]
    if blueprint["kind"] != "model":
        raise UsageError(f"{path} holds a policy. Open it with traxel.load_policy.")
    network = rebuild(blueprint["network"], model)
    example = blueprint["example"]
    structure: Any = jax.tree.structure(example)
    weights, state = restore_for_inference(record, lambda key: network.init(key, example), path)
    apply = jax.jit(lambda weights, state, x: network.apply(weights, state, x, jax.random.key(0), False)[0])

    def to_batch(expected: Any, given: Any) -> Any:
        batch = np.asarray(given)
        if batch.ndim == 0 or batch.shape[1:] != expected.shape[1:]:
            raise UsageError(
                f"The model takes a batch of inputs of shape {expected.shape[1:]}, but got shape {batch.shape}. "
                "For one example, add a leading axis."
            )
        return batch

    def predict(inputs: Tree) -> Tree:
        try:
            parts = structure.flatten_up_to(inputs)
        except ValueError as error:
            raise UsageError(f"The model takes inputs nested as {jax.tree.map(np.shape, example)}.") from error
        batch = jax.tree.unflatten(structure, map(to_batch, jax.tree.leaves(example), parts))
        return jax.device_get(apply(weights, state, batch))

    return predict
