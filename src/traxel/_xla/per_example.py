"""Makes a function of one batch size into one of any. Exports need it, so the switch leaves it on."""

import itertools
from collections.abc import Callable

import jax
from jax.interpreters import partial_eval

from traxel.models.model import Tree

Batched = Callable[[Tree, Tree], Tree]
"""Maps what all examples share, and a batch of them, to a batch of results."""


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
