"""Reads the arrays that a new run starts from: Traxel's, Trax's, or those of a safetensors file."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from traxel.errors import TraxelError, UsageError, import_extra, summarize
from traxel.secrets import redact_text
from traxel.settings.checks import PathLike, path_or_url
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.format.trax_files import holds_trax_checkpoint, read_trax_arrays, read_trax_checkpoint
from traxel.trainer.named_arrays import NamedArrays, leaves_by_name, list_some
from traxel.trainer.storage import layout
from traxel.urls import is_remote

ArrayMapping = Callable[[NamedArrays], Any]

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def read_arrays(path: PathLike) -> NamedArrays:
    """Returns the weights and model state of a checkpoint by the file's own names, as `init_mapping` gets them.

    Trax stores an order and no names, so its arrays are 'weights/0', 'weights/1' and so on, and then 'state/0'.

    Args:
      path: A `.safetensors` file, or a folder with `model.safetensors` or its shards; a checkpoint of any release of
        Trax, or its folder; or a run, checkpoint or snapshot of Traxel's.
    """
    place = path_or_url("The checkpoint", path)
    if is_safetensors(place):
        return _read_safetensors(place)
    if holds_trax_checkpoint(place):
        return read_trax_arrays(place)
    checkpoint = find_weights(place)
    return checkpoint.weights | checkpoint.model_state


def read_pretrained(path: Path, mapping: ArrayMapping | None, weights: NamedArrays, state: NamedArrays) -> Checkpoint:
    """Arrays that are mapped, or from safetensors, take the float type of the model's `weights` and `state`."""
    if not (mapping or is_safetensors(path)):
        return read_trax_checkpoint(path) if holds_trax_checkpoint(path) else find_weights(path)
    arrays, own = read_arrays(path), weights | state
    arrays = _mapped(mapping, arrays, path) if mapping else arrays
    for name in arrays.keys() & own.keys():
        if all(jnp.issubdtype(side[name].dtype, jnp.floating) for side in (arrays, own)):
            arrays[name] = arrays[name].astype(own[name].dtype, copy=False)
    return Checkpoint(
        step=0,
        weights={name: array for name, array in arrays.items() if name not in state},
        model_state={name: array for name, array in arrays.items() if name in state},
    )


def is_safetensors(path: Path) -> bool:
    """A run's folder is a run, even with an export in it."""
    if path.suffix in (".bin", ".pt", ".pth"):
        raise UsageError(
            f"{path.name} looks like PyTorch's pickle. Give the model's safetensors file, or save it as one."
        )
    if path.name.lower().endswith((".safetensors", ".safetensors.index.json")):
        return True
    return path.is_dir() and not (path / layout.RECORD).exists() and any((path / x).exists() for x in (_WHOLE, _INDEX))


def is_foreign(path: Path) -> bool:
    return is_safetensors(path) or holds_trax_checkpoint(path)


def _mapped(mapping: ArrayMapping, arrays: NamedArrays, path: Path) -> NamedArrays:
    try:
        named = leaves_by_name(result := mapping(dict(arrays)))
    except TraxelError:
        raise
    except Exception as error:
        listed = list_some([f"{name}: {array.dtype}{list(array.shape)}" for name, array in arrays.items()])
        raise UsageError(
            f"init_mapping fails on the arrays of {redact_text(str(path))} ({summarize(error)}). They are:{listed}"
        ) from error
    if not named or "" in named or not all(hasattr(array, "dtype") for array in named.values()):
        raise UsageError(f"init_mapping must return a dict from names to arrays, but returns {result!r:.100}.")
    return {name: np.asarray(array) for name, array in named.items()}


def _read_safetensors(path: Path) -> NamedArrays:
    load = import_extra("safetensors.numpy", "safetensors", "Reading safetensors").load_file
    if path.is_dir():
        path = path / _WHOLE if (path / _WHOLE).exists() else path / _INDEX
    try:
        if path.suffix == ".json":
            shards = sorted({Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()})
            parts = (_read_safetensors(path.parent / name) for name in shards if name.endswith(".safetensors"))
            return {name: array for part in parts for name, array in part.items()}
        if not is_remote(path):
            return load(path)
        with tempfile.NamedTemporaryFile() as copy:  # The library reads bfloat16 only from a file.
            Path(copy.name).write_bytes(path.read_bytes())
            return load(copy.name)
    except TraxelError:
        raise
    except Exception as error:
        raise UsageError(
            redact_text(
                f"Cannot read {path} as safetensors ({summarize(error)}). Check the path, or download it again."
            )
        ) from error
