"""Adapts Flax modules to the init/apply contract."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from flax import linen
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError, summarize
from traxel.models.contract import Model, Tree

# The names that Flax modules give their mode argument, each with its value while training.
_MODE_ARGUMENTS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def instantiate(name: str, model: Any) -> Any:
    """Returns the model itself, calling `model` first if it is a class or a function that makes one."""
    built = model
    if not _is_model(model) and callable(model):
        try:
            built = model()
        except TypeError as error:
            raise UsageError(f"{name} cannot be built without arguments ({summarize(error)}).") from error
    if not _is_model(built):
        raise UsageError(
            f"{name} must be a Flax module, a traxel.models.Model, or a function that returns one, "
            f"but is {built!r}. In gin, write it as a reference: @MLP."
        )
    return built


def as_model(module: Any) -> Model:
    """Takes what `instantiate` returns."""
    if isinstance(module, Model):
        return module
    return _from_linen(module) if isinstance(module, linen.Module) else _from_nnx(module)


def _is_model(candidate: Any) -> bool:
    # NNX is slow to import, and whoever holds one of its modules has imported it already.
    nnx = sys.modules.get("flax.nnx")
    return isinstance(candidate, Model | linen.Module) or bool(nnx and isinstance(candidate, nnx.Module))


def _mode_arguments(call: Callable[..., Any], train: bool) -> dict[str, Any]:
    accepted = inspect.signature(call).parameters
    return {name: train == when_training for name, when_training in _MODE_ARGUMENTS.items() if name in accepted}


def _from_linen(module: linen.Module) -> Model:
    call: Any = type(module).__call__

    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        variables = dict(module.init(key, inputs, **_mode_arguments(call, train=False)))
        return variables.pop("params", {}), variables

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        outputs, changed = module.apply(
            {"params": weights, **state},
            inputs,
            **_mode_arguments(call, train),
            rngs=key,  # Flax draws every stream that is not named, dropout included, from this key.
            mutable=list(state) if train else [],
        )
        return outputs, {**state, **changed}

    return Model(init, apply)


def _from_nnx(module: Any) -> Model:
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
        outputs = live(inputs, **_mode_arguments(live.__call__, train))
        return outputs, nnx.to_pure_dict(split(live)[-1]) if train else state

    return Model(init, apply)
