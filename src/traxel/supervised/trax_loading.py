"""A checkpoint of Trax's, loaded for use."""

from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.models import MLP, TransformerLM
from traxel.models.adapters import instantiate
from traxel.settings.checks import local_path
from traxel.supervised.loading import TrainedModel, model_blueprint
from traxel.trainer.checkpoints.trax_files import read_trax_checkpoint
from traxel.trainer.trainer import PathLike


def load_trax_checkpoint(path: PathLike, model: Any) -> TrainedModel:
    """Returns the model as `load_model` does. It needs no Trax, runs nothing from the file, and writes nothing.

    Args:
      path: A Trax output folder, or one `.pkl.gz` in it.
      model: An `MLP` or a `TransformerLM` with the arguments that Trax's had. The file does not say them.
    """
    module = instantiate("model", model)
    if not isinstance(module, MLP | TransformerLM):
        raise UsageError(f"Trax's weights load into an MLP or a TransformerLM, not a {type(module).__name__}.")
    record = read_trax_checkpoint(local_path("The Trax checkpoint", path))
    if isinstance(module, TransformerLM):
        example: Any = np.zeros((1, module.max_len), np.int32)
    else:
        example = np.zeros((1, *record["input_shape"]), np.float32)
    return TrainedModel(
        record | {"settings": {"random_seed": 0}, "blueprint": model_blueprint(module, example)}, module
    )
