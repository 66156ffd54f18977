"""A checkpoint of Trax's, loaded for use."""

from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models import MLP, TimeSeriesModel, TransformerLM
from traxel.models.adapters import as_model, instantiate
from traxel.settings.checks import PathLike, local_path
from traxel.supervised.trained.model import TrainedModel
from traxel.supervised.trained.spec import model_spec
from traxel.trainer.checkpoints.format.trax_files import read_trax_checkpoint
from traxel.trainer.named_arrays import to_named


def load_trax_checkpoint(path: PathLike, model: Any) -> TrainedModel:
    """Returns the model of a Trax checkpoint. It needs no Trax, runs nothing from the file, and writes nothing.

    Args:
      path: A Trax output folder, or one `.pkl.gz` in it.
      model (module): An `MLP`, `TransformerLM` or `TimeSeriesModel` with the arguments that Trax's had.
    """
    module = instantiate("model", model)
    if not isinstance(module, MLP | TransformerLM | TimeSeriesModel):
        kinds = "an MLP, a TransformerLM or a TimeSeriesModel"
        raise UsageError(f"Trax's weights load into {kinds}, not a {type(module).__name__}.")
    checkpoint = read_trax_checkpoint(local_path("The Trax checkpoint", path))
    if isinstance(module, TransformerLM):
        example: Any = np.zeros((1, module.max_len), np.int32)
    else:
        example = np.zeros((1, *checkpoint.network_spec["input_shape"]), np.float32)
    if isinstance(module, TimeSeriesModel):
        module = module.suited_to(module.spaces, example.shape[1])
        model_state = jax.jit(as_model(module).init)(jax.random.key(0), example)[1]
        checkpoint = checkpoint.replace(model_state=to_named(model_state))
    return TrainedModel(
        checkpoint.replace(settings={"random_seed": 0}, network_spec=model_spec(module, example)), module
    )
