"""Flax linen modules."""

from collections.abc import Callable
from typing import Any

from flax import linen, traverse_util
from jaxtyping import PRNGKeyArray

from traxel.models.adapters.modes import mode_arguments
from traxel.models.contract import Model, Tree


def from_linen(module: linen.Module) -> Model:
    def in_mode(train: bool) -> linen.Module:
        """Some modules hold their mode in a field."""
        fields = {
            name: on
            for name, on in mode_arguments(type(module), train).items()
            if getattr(module, name, None) is not None
        }
        return module.clone(**fields) if fields else module

    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        with linen.intercept_methods(_mode_setter(train=False)):
            variables = dict(in_mode(False).init(key, inputs))
        # What `sow` collects grows with every call, so it is no state.
        state = {name: tree for name, tree in variables.items() if name != "params" and not _is_sown(tree)}
        return variables.get("params", {}), state

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        with linen.intercept_methods(_mode_setter(train)):
            # Flax draws every stream that is not named, dropout included, from the one key.
            outputs, changed = in_mode(train).apply(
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
            modes = mode_arguments(type(context.module).__call__, train)
            kwargs = {name: on for name, on in modes.items() if getattr(context.module, name, None) is None} | kwargs
        callers.append(context.module)
        try:
            return method(*args, **kwargs)
        finally:
            callers.pop()

    return call_in_mode


def _is_sown(collection: Tree) -> bool:
    return all(type(value) is tuple for value in traverse_util.flatten_dict(collection).values())
