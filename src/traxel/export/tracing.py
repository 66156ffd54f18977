"""Traces a function for any batch size and any platform."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from traxel.models.contract import Tree

Batched = Callable[[Tree, Tree], Tree]
"""Maps what all examples share, and a batch of them, to a batch of results."""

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


def per_example(function: Batched, shared: Tree, examples: Tree) -> Batched:
    """Traces a batch of one now, down to JAX's primitives, and maps that over any batch."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(shared, examples)

    def on_one(shared: Tree, example: Tree) -> Tree:
        batch = [leaf[None] for leaf in jax.tree.leaves(example)]
        results = jaxpr_as_fun(traced)(*jax.tree.leaves(shared), *batch)
        return jax.tree.unflatten(jax.tree.structure(shapes), [leaf.squeeze(0) for leaf in results])

    return jax.vmap(on_one, in_axes=(None, 0))


def export_for_every_platform(function: Callable[..., Any], *arguments: Tree) -> jax.export.Exported:
    """Settles for this platform alone if some operation has no form on another."""
    try:
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
    except Exception:
        return jax.export.export(jax.jit(function))(*arguments)
