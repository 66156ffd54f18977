"""Adapts Flax modules to the init/apply contract."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, traverse_util
from jaxtyping import PRNGKeyArray

from traxel.errors import TraxelError, UsageError, summarize
from traxel.models.contract import Model, Tree

# The names that Flax modules give their mode argument, each with its value while training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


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
        model = module
    else:
        model = _from_linen(module) if isinstance(module, linen.Module) else _from_nnx(module)

    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        try:
            weights, state = model.init(key, inputs)
            jax.eval_shape(lambda: model.apply(weights, state, inputs, key, False))
        except TraxelError:
            raise
        except Exception as error:
            given = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", inputs)
            raise UsageError(
                f"The model fails on a batch of one input, {given} ({summarize(error)}). Make it take that form."
            ) from error
        return weights, state

    return Model(init, model.apply)


def _is_model(candidate: Any) -> bool:
    # NNX is slow to import, and whoever holds one of its modules has imported it already.
    nnx = sys.modules.get("flax.nnx")
    return isinstance(candidate, Model | linen.Module) or bool(nnx and isinstance(candidate, nnx.Module))


def _mode_arguments(call: Callable[..., Any], train: bool) -> dict[str, Any]:
    accepted = inspect.signature(call).parameters
    return {name: train == when_training for name, when_training in _MODE_ARGUMENTS.items() if name in accepted}


def _from_linen(module: linen.Module) -> Model:
    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        with linen.intercept_methods(_mode_setter(train=False)):
            variables = dict(module.init(key, inputs))
        # What `sow` collects grows with every call, so it is no state.
        state = {name: tree for name, tree in variables.items() if name != "params" and not _is_sown(tree)}
        return variables.get("params", {}), state

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        with linen.intercept_methods(_mode_setter(train)):
            # Flax draws every stream that is not named, dropout included, from the one key.
            outputs, changed = module.apply(
                {"params": weights, **state}, inputs, rngs=key, mutable=list(state) if train else []
            )
        return outputs, {**state, **changed}

    return Model(init, apply)


def _mode_setter(train: bool) -> Callable[..., Any]:
    """Passes the mode to the outermost module, and to the layers of a `Sequential`, which has none to pass on."""
    callers: list[linen.Module] = []

    def call_in_mode(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__":
            return method(*args, **kwargs)
        if all(isinstance(caller, linen.Sequential) for caller in callers):
            modes = _mode_arguments(type(context.module).__call__, train)
            kwargs = {name: on for name, on in modes.items() if getattr(context.module, name, None) is None} | kwargs
        callers.append(context.module)
        try:
            return method(*args, **kwargs)
        finally:
            callers.pop()

    return call_in_mode


def _is_sown(collection: Tree) -> bool:
    return all(type(value) is tuple for value in traverse_util.flatten_dict(collection).values())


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
