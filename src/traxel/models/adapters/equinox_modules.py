"""Equinox modules, which take one example at a time."""

import collections
from collections.abc import Collection
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from traxel.models.adapters.modes import hold_in_evaluation_mode, key_arguments, mode_arguments
from traxel.models.model import Model, Tree
from traxel.models.names import names_of, starts_with


def from_equinox(made: Any, held: Collection[str]) -> Model:
    """Takes a module, or the pair from `make_with_state`. A layer that comes in inference mode stays so."""
    import equinox

    module, state = made if isinstance(made, tuple) else (equinox.nn.delete_init_state(made), equinox.nn.State(made))
    trained, fixed = equinox.partition(module, equinox.is_inexact_array)
    leaves, structure = jax.tree.flatten(trained)
    initial_weights = dict(zip(names_of(trained), leaves, strict=True))
    indices = _state_indices(module)
    initial_state, state_structure = _by_layer(state, indices), jax.tree.structure(state)
    frozen = {index.marker for path, index in indices.items() if any(starts_with(name, path) for name in held)}

    def freeze(node: Any) -> None:
        for child in jax.tree.leaves(node, lambda part: part is not node and isinstance(part, equinox.Module)):
            if isinstance(child, equinox.nn.StateIndex):
                if child.marker in frozen:
                    hold_in_evaluation_mode(node)
            elif isinstance(child, equinox.Module):
                freeze(child)

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        live = equinox.combine(jax.tree.unflatten(structure, map(weights.get, initial_weights)), fixed)
        live = live if train else equinox.nn.inference_mode(live)
        if frozen:
            freeze(live)

        def on_one(example: Tree) -> tuple[Tree, Tree]:
            own_key = jax.random.fold_in(key, jax.lax.axis_index("batch"))
            options = key_arguments(live.__call__, own_key) | mode_arguments(live.__call__, train)
            if not initial_state:
                return live(example, **options), state
            outputs, new_state = live(example, jax.tree.unflatten(state_structure, state.values()), **options)
            return outputs, collections.OrderedDict(zip(state, jax.tree.leaves(new_state), strict=True))

        return jax.vmap(on_one, out_axes=(0, None), axis_name="batch")(inputs)

    return Model(lambda key, inputs: (initial_weights, initial_state), apply)


def _state_indices(module: Any) -> dict[str, Any]:
    """Returns each `StateIndex` by its path."""
    import equinox

    found = jax.tree.leaves_with_path(module, lambda node: isinstance(node, equinox.nn.StateIndex))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): node
        for path, node in found
        if isinstance(node, equinox.nn.StateIndex)
    }


def _by_layer(state: Any, indices: dict[str, Any]) -> Tree:
    """Returns the arrays of a `State` in its own order, each named after the path to its index."""
    paths = {index.marker: path for path, index in reversed(indices.items())}
    values, markers = state.tree_flatten()
    names = (name for marker, value in zip(markers, values, strict=True) for name in names_of({paths[marker]: value}))
    return collections.OrderedDict(zip(names, jax.tree.leaves(state), strict=True))
