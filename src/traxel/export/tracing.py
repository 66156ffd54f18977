"""Traces a function for any batch size and any platform."""

from collections.abc import Callable
from typing import Any

import jax

from traxel._xla.per_example import Batched, per_example
from traxel.models.model import Tree

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def with_symbolic_batch(examples: Tree) -> Tree:
    (batch,) = jax.export.symbolic_shape("batch")
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((batch, *leaf.shape[1:]), leaf.dtype), examples)


def any_batch(function: Batched, shared: Tree, examples: Tree) -> Batched:
    """Returns a form that can be traced without knowing the batch size, which `len(x)` or a loop would need."""
    try:
        jax.eval_shape(function, shared, with_symbolic_batch(examples))
    except Exception:
        return per_example(function, shared, examples)
    return function


def export_for_every_platform(function: Callable[..., Any], *arguments: Tree) -> jax.export.Exported:
    """Settles for this platform alone if some operation has no form on another."""
    try:
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
    except Exception:
        return jax.export.export(jax.jit(function))(*arguments)
