"""Flax NNX modules."""

from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from traxel.models.adapters.modes import mode_arguments
from traxel.models.contract import Model, Tree


def from_nnx(module: Any) -> Model:
    """An NNX module comes with its weights, so the run's seed does not choose them."""
    from flax import nnx

    def split(whole: Any) -> Any:
        return nnx.split(whole, nnx.Param, nnx.RngState, ...)

    graph, initial_weights, streams, initial_state = split(module)

    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        return nnx.to_pure_dict(initial_weights), nnx.to_pure_dict(initial_state)

    def fill(template: Any, values: Tree) -> Any:
        return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(values))

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        live = nnx.merge(graph, fill(initial_weights, weights), streams, fill(initial_state, state), copy=True)
        for index, (_, node) in enumerate(nnx.iter_graph(live)):
            if isinstance(node, nnx.RngKey):
                node[...] = jax.random.split(jax.random.fold_in(key, index), node.shape)
        live.train() if train else live.eval()
        outputs = live(inputs, **mode_arguments(live.__call__, train))
        return outputs, nnx.to_pure_dict(split(live)[-1]) if train else state

    return Model(init, apply)
