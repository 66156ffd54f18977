"""Flax NNX modules."""

from collections.abc import Collection
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from traxel import capture
from traxel.models.adapters.modes import hold_in_evaluation_mode, mode_arguments
from traxel.models.adapters.sown import offer_sown
from traxel.models.model import Model, Tree

_MODE_ATTRIBUTES = ("deterministic", "use_running_average")


def from_nnx(module: Any, held: Collection[str]) -> Model:
    """The module comes with its weights. A layer that comes in evaluation mode stays so."""
    from flax import nnx

    def is_sown(path: Any, node: Any) -> bool:
        """What `sow` collects grows with every call, so it is no state."""
        return isinstance(node, nnx.Intermediate) and type(node.get_value()) is tuple

    parts: Any = nnx.split(module, nnx.Param, nnx.RngState, is_sown, ...)
    graph, initial_weights, streams, sown, initial_state = parts
    state_paths = nnx.to_flat_state(initial_state).paths
    frozen_layers = {name.rpartition("/")[0] for name in held}

    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        return nnx.to_pure_dict(initial_weights), nnx.to_pure_dict(initial_state)

    def fill(template: Any, values: Tree) -> Any:
        return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(values))

    def newly_sown(live: Any) -> dict[Any, Any]:
        """A module that was called before it was given has sown already."""
        n_earlier = {path: len(node.get_value()) for path, node in nnx.to_flat_state(sown)}
        return {
            path: node.get_value()[n_earlier[path] :] if path in n_earlier else node.get_value()
            for path, node in nnx.to_flat_state(nnx.state(live, nnx.Not(nnx.Any(nnx.Param, nnx.RngState))))
            if path not in state_paths or isinstance(node, nnx.Intermediate)
        }

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        live = nnx.merge(graph, fill(initial_weights, weights), streams, sown, fill(initial_state, state), copy=True)
        evaluating, frozen = [], []
        for index, (path, node) in enumerate(nnx.iter_graph(live)):
            if isinstance(node, nnx.RngKey):
                node[...] = jax.random.split(jax.random.fold_in(key, index), node.shape)
            elif isinstance(node, nnx.Module):
                evaluating += [(node, name) for name in _MODE_ATTRIBUTES if getattr(node, name, None) is True]
                if "/".join(map(str, path)) in frozen_layers:
                    frozen.append(node)
        live.train() if train else live.eval()
        for node, name in evaluating:
            setattr(node, name, True)
        for node in frozen:
            hold_in_evaluation_mode(node)
        outputs = live(inputs, **mode_arguments(live.__call__, train))
        if not train:
            return outputs, state
        if capture.is_capturing():
            offer_sown(newly_sown(live))
        return outputs, nnx.to_pure_dict(nnx.state(live, lambda path, node: path in state_paths))

    return Model(init, apply)
