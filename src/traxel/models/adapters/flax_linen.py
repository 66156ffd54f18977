"""Flax linen modules."""

from collections.abc import Callable, Collection
from typing import Any

from flax import linen, traverse_util
from flax.core import DenyList
from jaxtyping import PRNGKeyArray

from traxel import capture
from traxel.models.adapters.modes import call_in_evaluation_mode, mode_arguments
from traxel.models.adapters.sown import offer_sown
from traxel.models.model import Model, Tree


def from_linen(module: linen.Module, held: Collection[str]) -> Model:
    frozen_layers = {"/".join(name.split("/")[1:-1]) for name in held}

    def in_mode(train: bool) -> linen.Module:
        fields = _mode_fields(module, train)
        return module.clone(**fields) if fields else module

    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        with linen.intercept_methods(_mode_setter(train=False)):
            variables = dict(in_mode(False).init(key, inputs))
        # What `sow` collects grows with every call, so it is no state.
        state = {name: tree for name, tree in variables.items() if name != "params" and not _is_sown(tree)}
        return variables.get("params", {}), state

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        keeps_sown = train and capture.is_capturing()
        mutable: Any = DenyList("params") if keeps_sown else list(state) if train else []
        with linen.intercept_methods(_mode_setter(train)), linen.intercept_methods(_freezer(frozen_layers)):
            # Flax draws every stream that is not named, dropout included, from the one key.
            outputs, changed = in_mode(train).apply({"params": weights, **state}, inputs, rngs=key, mutable=mutable)
        if keeps_sown:
            offer_sown(traverse_util.flatten_dict({name: tree for name, tree in changed.items() if name not in state}))
        return outputs, {name: changed.get(name, tree) for name, tree in state.items()}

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


def _freezer(paths: Collection[str]) -> Callable[..., Any]:
    """Runs the layers at these paths in evaluation mode, whether their mode is a field or an argument."""

    def call(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if not paths or context.method_name != "__call__" or not layer.scope or "/".join(layer.path) not in paths:
            return method(*args, **kwargs)
        fields = _mode_fields(layer, train=False)
        for name, on in fields.items():
            object.__setattr__(layer, name, on)  # It is bound, and so a copy that lasts for this call.
        return method(*args, **kwargs) if fields else call_in_evaluation_mode(method, *args, **kwargs)

    return call


def _mode_fields(module: linen.Module, train: bool) -> dict[str, Any]:
    """Some modules hold their mode in a field."""
    modes = mode_arguments(type(module), train)
    return {name: on for name, on in modes.items() if getattr(module, name, None) is not None}


def _is_sown(collection: Tree) -> bool:
    return all(type(value) is tuple for value in traverse_util.flatten_dict(collection).values())
