"""The weights and the model state alone, by name."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from traxel.errors import UsageError, import_extra
from traxel.export.exportable import NamedWeights


def write(named: NamedWeights, path: Path) -> None:
    safetensors = import_extra("safetensors.numpy", "safetensors", "Writing safetensors")
    if shared := named.weights.keys() & named.model_state.keys():
        raise UsageError(f"{min(shared)} names both a weight and model state. Rename one in the network.")
    # safetensors writes an array's memory as it lies, which would scramble a transposed one.
    arrays = {name: np.array(x, order="C") for name, x in (named.weights | named.model_state).items()}
    metadata = {**named.metadata, "model_state": sorted(named.model_state)}
    path.write_bytes(safetensors.save(arrays, {key: json.dumps(x, default=_listed) for key, x in metadata.items()}))


def _listed(array: Any) -> Any:
    return np.asarray(array).tolist()
