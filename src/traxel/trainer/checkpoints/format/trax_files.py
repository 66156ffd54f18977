"""Reads the weights in Trax's own checkpoints, and gives them Traxel's names. Nothing here writes."""

import collections
import contextlib
import gzip
import io
import mmap
import pickle
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from traxel.errors import UsageError, summarize
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.format.unpickling import ARRAY_GLOBALS, empty_array, unpickle
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.storage import layout
from traxel.urls import is_remote

MAX_UNPACKED_BYTES = 2**32
_LAYOUTS = ("Jun-18-2020", "Mar-10-2021")
_MAP_THEM = "Give it as init_checkpoint, with an init_mapping; traxel.trainer.read_arrays shows what that gets."
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_SIZE = 2**24

_DENSE, _NORM = ("kernel", "bias"), ("scale", "bias")
_BLOCK = [
    ("attention_norm", _NORM),
    *((f"attention/{part}", _DENSE) for part in ("query", "key", "value", "output")),
    ("dense_norm", _NORM),
    ("dense_0", _DENSE),
    ("dense_1", _DENSE),
]


class _Inert:
    """Stands for one of Trax's classes, and only keeps its state."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _jax_array(function: Any, arguments: Any, array_state: Any, *rest: Any) -> Any:
    array = empty_array()
    array.__setstate__(array_state)
    return array


_STAND_INS = ARRAY_GLOBALS | {
    "builtins.list": list,
    "collections.defaultdict": collections.defaultdict,
    "jax._src.array._reconstruct_array": _jax_array,
    "numpy._core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "numpy._core.numeric._frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(
        shape, order=order
    ),
    **{f"numpy.{name}": np.dtype(name) for name in ("float32", "float64", "int32", "int64", "uint8")},
    **dict.fromkeys(["trax.history.History", "trax.shapes.ShapeDtype", "trax.supervised.history.History"], _Inert),
}


def holds_trax_checkpoint(path: Path) -> bool:
    if is_remote(path):
        return False
    try:
        with _main_file(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            is_ours = b"traxel" in data[:64]
            return data[:2] == _GZIP_MAGIC or (not is_ours and data.find(b"trax.history") >= 0)
    except (OSError, ValueError):
        return False


def read_trax_checkpoint(path: Path) -> Checkpoint:
    """Returns its step and weights, and in the network's spec the `input_shape` of one example."""
    with _opened(path) as (file, stored):
        _check_layout(file, stored)
        weights = _by_name(
            file, [_from_bits(array).astype(np.float32) for array in _weights_and_state(file, stored)[0]]
        )
        signature = stored["input_signature"]
        while isinstance(signature, tuple | list):
            signature = signature[0]
        spec = {"input_shape": signature.state[1]["shape"][1:]}
        return Checkpoint(step=int(stored["step"]), weights=weights, network_spec=spec)


def read_trax_arrays(path: Path) -> NamedArrays:
    """Takes any layout and any network. The arrays are in the order of the layers, depth first."""
    with _opened(path) as (file, stored):
        weights, state = _weights_and_state(file, stored)
        named = {f"weights/{n}": _from_bits(np.asarray(leaf)) for n, leaf in enumerate(jax.tree.leaves(weights))}
        return named | {f"state/{n}": np.asarray(leaf) for n, leaf in enumerate(jax.tree.leaves(state))}


def _weights_and_state(file: Path, stored: Any) -> tuple[Any, Any]:
    if isinstance(stored, tuple):  # Release 1.1.2 has its step second, where old RL has the state.
        return stored[0][0], stored[3 if isinstance(stored[1], int) else 1]
    if "flat_weights" not in stored:
        return stored["weights"], stored.get("state", stored.get("model_state"))
    flat = stored["flat_weights"]
    if isinstance(flat, int) and stored["version_timestamp"] == _LAYOUTS[-1]:
        flat = _read_arrays(file.with_name(f"{file.name.partition('.pkl')[0]}.weights.npy.gz"))
    elif isinstance(flat, int):
        flat = [unpickle(_unpacked(file.with_name(f"{file.name}.shard{n}")), _STAND_INS) for n in range(flat)]
    return flat, stored.get("flat_state")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Path, Any]]:
    """Yields the main file and what it holds, and words whatever goes wrong with that."""
    file = _main_file(path)
    try:
        yield file, unpickle(_unpacked(file), _STAND_INS)
    except UsageError:
        raise
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{file} is no checkpoint of Trax's that Traxel can read: {error}. Nothing in it was run."
        ) from error
    except Exception as error:
        raise UsageError(f"{file} is damaged, or not Trax's ({summarize(error)}). Copy it again.") from error


def _main_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    return path / layout.RECORD if (path / layout.RECORD).exists() else path / f"{layout.RECORD}.gz"


def _unpacked(path: Path) -> bytes:
    data = io.BytesIO()
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
            while data.write(file.read(_CHUNK_SIZE)):
                if data.tell() > MAX_UNPACKED_BYTES:
                    raise UsageError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB, the limit.")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged ({summarize(error)})"
        raise UsageError(f"Cannot read {path}: {reason}. Give a Trax output folder with all its files.") from error
    return data.getvalue()


def _check_layout(file: Path, stored: Any) -> None:
    if isinstance(stored, dict) and stored.get("format") == "traxel":
        raise UsageError(f"{file} is Traxel's own. Open it with traxel.load_model.")
    if isinstance(stored, dict):
        found = stored.get("version_timestamp") or ("Layer.save_to_file" if "flat_weights" in stored else "unknown")
    else:
        found = "1.1.2 or old RL (a tuple)" if isinstance(stored, tuple) else "unknown"
    if found not in _LAYOUTS:
        raise UsageError(
            f"{file} has the layout {found}, and Traxel names the arrays of Trax's {' and '.join(_LAYOUTS)}. "
            f"{_MAP_THEM}"
        )


def _read_arrays(path: Path) -> list[Any]:
    data, arrays = _unpacked(path), []
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        try:
            arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
        except (ValueError, MemoryError) as error:
            raise UsageError(
                f"{path} is damaged at array {len(arrays)} ({summarize(error)}). Copy it again."
            ) from error
    return arrays


def _from_bits(array: Any) -> Any:
    """Trax stores bfloat16 as its bits."""
    return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array


def _by_name(file: Path, flat: Sequence[Any]) -> NamedArrays:
    """The file has only an order. The ranks tell the two networks apart."""
    ranks = [array.ndim for array in flat]
    if flat and ranks == [2, 1] * (len(flat) // 2):
        layers: list[tuple[str, Sequence[str]]] = [(f"dense_{index}", _DENSE) for index in range(len(flat) // 2)]
    elif len(flat) % (2 * len(_BLOCK)) == 6 and ranks[0] == 2 and ranks[1] in (2, 3):
        flat = [flat[0], flat[1].reshape(flat[1].shape[-2:]), *flat[2:]]
        blocks = [
            (f"torso/block_{n}/{name}", parts) for n in range(len(flat) // (2 * len(_BLOCK))) for name, parts in _BLOCK
        ]
        layers = [("torso", ("input/embedding", "positions")), *blocks, ("torso/norm", _NORM), ("head", _DENSE)]
    else:
        raise UsageError(
            f"The {len(flat)} arrays of {file} are those of no MLP or TransformerLM, the two that Traxel names. "
            f"{_MAP_THEM}"
        )
    return dict(zip([f"{layer}/{part}" for layer, parts in layers for part in parts], flat, strict=True))
