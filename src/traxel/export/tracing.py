"""Traces a function for any batch size and any platform."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval

from traxel.models.model import Tree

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
    as_arguments = jax.make_jaxpr(lambda consts, *rest: jax.core.eval_jaxpr(traced.jaxpr, consts, *rest))(
        traced.consts, *jax.tree.leaves((shared, examples))
    ).jaxpr
    # Dead code goes, and with it the random keys of dropout, for which not every format has a type.
    live, is_used = partial_eval.dce_jaxpr(as_arguments, [True] * len(traced.out_avals))

    def on_one(shared: Tree, example: Tree) -> Tree:
        batch = [leaf[None] for leaf in jax.tree.leaves(example)]
        arguments = itertools.compress([*traced.consts, *jax.tree.leaves(shared), *batch], is_used)
        results = jax.core.eval_jaxpr(live, [], *arguments)
        return jax.tree.unflatten(jax.tree.structure(shapes), [leaf.squeeze(0) for leaf in results])

    return jax.vmap(on_one, in_axes=(None, 0))


def export_for_every_platform(function: Callable[..., Any], *arguments: Tree) -> jax.export.Exported:
    """Settles for this platform alone if some operation has no form on another."""
    try:
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
    except Exception:
        return jax.export.export(jax.jit(function))(*arguments)
