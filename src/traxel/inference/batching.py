"""Gives a network that was rebuilt from an export the rule for `jax.vmap` that it lacks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap

from traxel.models.model import Model, Tree


def with_vmap_rule(exported: Model) -> Model:
    """A function with such a rule has no gradient, so each of the two passes gets its own."""

    def call(variables: Tree, inputs: Tree) -> Tree:
        return exported.apply(variables[0], variables[1], inputs, jax.random.key(0), False)[0]

    forward = custom_vmap(call)

    @forward.def_vmap
    def in_one_batch(size: int, is_mapped: Any, variables: Tree, inputs: Tree) -> tuple[Tree, Tree]:
        def spread(tree: Tree, flags: Tree) -> Tree:
            return jax.tree.map(
                lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape)), tree, flags
            )

        inputs = spread(inputs, is_mapped[1])
        if any(jax.tree.leaves(is_mapped[0])):  # As for runs on several seeds, whose weights differ.
            outputs = jax.lax.map(lambda each: forward(*each), (spread(variables, is_mapped[0]), inputs))
        else:
            joined = forward(variables, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), inputs))
            outputs = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), joined)
        return outputs, jax.tree.map(lambda _: True, outputs)

    @sequential_vmap
    def backward(arguments: Tree, cotangents: Tree) -> Tree:
        gradients = jax.vjp(call, *arguments)[1](cotangents)
        return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, gradients)

    both = jax.custom_vjp(lambda *arguments: forward(*arguments))
    both.defvjp(lambda *arguments: (forward(*arguments), arguments), backward)
    return Model(exported.init, lambda weights, state, inputs, key, train: (both((weights, state), inputs), state))
