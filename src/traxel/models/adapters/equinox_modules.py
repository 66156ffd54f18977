"""Equinox modules, which take one example at a time."""

from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from traxel.models.adapters.modes import key_arguments, mode_arguments
from traxel.models.contract import Model, Tree


def from_equinox(made: Any) -> Model:
    """Takes a module, or the pair from `make_with_state`. It comes with its weights, as an NNX module does."""
    import equinox

    module, state = made if isinstance(made, tuple) else (equinox.nn.delete_init_state(made), equinox.nn.State(made))
    trained, fixed = equinox.partition(module, equinox.is_inexact_array)
    paths, structure = jax.tree.flatten_with_path(trained)
    initial_weights = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in paths}
    initial_state, state_structure = jax.tree.flatten(state)

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        live = equinox.combine(jax.tree.unflatten(structure, map(weights.get, initial_weights)), fixed)
        live = equinox.nn.inference_mode(live, value=not train)

        def on_one(example: Tree) -> tuple[Tree, Tree]:
            own_key = jax.random.fold_in(key, jax.lax.axis_index("batch"))
            options = key_arguments(live.__call__, own_key) | mode_arguments(live.__call__, train)
            if not initial_state:
                return live(example, **options), state
            outputs, new_state = live(example, jax.tree.unflatten(state_structure, state), **options)
            return outputs, jax.tree.leaves(new_state)

        return jax.vmap(on_one, out_axes=(0, None), axis_name="batch")(inputs)

    return Model(lambda key, inputs: (initial_weights, initial_state), apply)
