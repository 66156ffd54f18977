"""ONNX, by way of jax2onnx. The file is run before it is handed over."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen

from traxel._xla.per_example import Batched, per_example
from traxel.errors import UsageError, import_extra
from traxel.export.exportable import Arrays, Exportable

MAX_BYTES = 2_000_000_000
"""One file is one protocol buffer, which cannot pass 2 GiB."""

_CHECKED_BATCH_SIZES = (1, 3)
_LEAST_MASKED_LOGIT = 1e29  # In size. One of those must not widen the tolerance for the others.
_POOL_ARGUMENTS = ("window_shape", "strides", "padding", "count_include_pad")


def write(exportable: Exportable, path: Path) -> None:
    n_bytes = sum(array.nbytes for array in (*exportable.weights.values(), *exportable.model_state.values()))
    if n_bytes > MAX_BYTES:
        raise UsageError(f"The weights take {n_bytes:,} bytes, and ONNX holds {MAX_BYTES:,}. Try safetensors.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # An export is no reason to call anybody.
    jax2onnx, onnxruntime = (import_extra(name, "onnx", "Writing ONNX") for name in ("jax2onnx", "onnxruntime"))

    def convert(function: Batched) -> None:
        def infer(*inputs: Any) -> list[Any]:
            weights = jax.tree.map(jax.numpy.asarray, exportable.weights)
            with _pooling_by_keyword():
                outputs = function(weights, dict(zip(exportable.examples, inputs, strict=True)))
            return [outputs[name] for name in exportable.output_names]

        with _quietly():
            model = jax2onnx.to_onnx(
                infer,
                [jax.ShapeDtypeStruct(("batch", *x.shape[1:]), x.dtype) for x in exportable.examples.values()],
                model_name="traxel",
                input_names=list(exportable.examples),
                output_names=exportable.output_names,
            )
        path.write_bytes(model.SerializeToString())
        _check(exportable, onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"]))

    # jax2onnx makes the best graph from Flax's layers, but knows more of JAX's primitives than of ways to use those.
    from_primitives = per_example(exportable.function, exportable.weights, exportable.examples)
    try:
        convert(exportable.function)
    except Exception:
        convert(from_primitives)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    chatty = logging.getLogger("onnx_ir")
    level = chatty.level
    chatty.setLevel(logging.ERROR)
    try:
        with jax.numpy_rank_promotion("allow"):
            yield
    finally:
        chatty.setLevel(level)


@contextlib.contextmanager
def _pooling_by_keyword() -> Iterator[None]:
    """jax2onnx puts its own pooling functions in the place of Flax's, and they take only keywords."""

    def by_keyword(pool: Any) -> Any:
        return lambda x, *args, **options: pool(x, **dict(zip(_POOL_ARGUMENTS, args, strict=False)), **options)

    patched = {name: getattr(linen, name) for name in ("avg_pool", "max_pool", "min_pool") if hasattr(linen, name)}
    vars(linen).update({name: by_keyword(pool) for name, pool in patched.items()})
    try:
        yield
    finally:
        vars(linen).update(patched)


def _check(exportable: Exportable, session: Any) -> None:
    rng = np.random.default_rng(0)
    for batch_size in _CHECKED_BATCH_SIZES:
        inputs: Arrays = {name: _like(x.repeat(batch_size, axis=0), rng) for name, x in exportable.examples.items()}
        # By default, accelerators round what they multiply by more than the tolerance.
        with jax.default_matmul_precision("highest"):
            expected = jax.jit(exportable.function)(exportable.weights, inputs)
        for name, output in zip(exportable.output_names, session.run(None, inputs), strict=True):
            wanted = np.asarray(expected[name], np.float64)
            tolerance = 1e-3 * np.abs(wanted).max(initial=1, where=np.abs(wanted) < _LEAST_MASKED_LOGIT)
            if output.shape != wanted.shape or not np.allclose(output, wanted, 1e-6, tolerance, equal_nan=True):
                raise ValueError(f"onnxruntime gives another {name} than JAX at batch size {batch_size}")


def _like(batch: Any, rng: np.random.Generator) -> Any:
    """Integers other than bytes are choices, whose range is not known here."""
    if batch.dtype == bool:
        return rng.random(batch.shape) < 0.5
    if batch.dtype.kind == "f":
        return (batch + rng.normal(size=batch.shape)).astype(batch.dtype)
    return rng.integers(0, 256, batch.shape, np.uint8) if batch.dtype == np.uint8 else batch
