"""Adapts users' models to the init/apply contract."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from flax import linen
from jaxtyping import PRNGKeyArray

from traxel.errors import TraxelError, UsageError, summarize
from traxel.models.adapters.equinox_modules import from_equinox
from traxel.models.adapters.flax_linen import from_linen
from traxel.models.adapters.flax_nnx import from_nnx
from traxel.models.adapters.pairs import from_pair
from traxel.models.contract import Model, Tree


def instantiate(name: str, model: Any) -> Any:
    """Returns the model itself, calling `model` first if it is a class or a function that makes one."""
    built = model
    if not _adapter_for(model) and callable(model):
        try:
            built = model()
        except TypeError as error:
            raise UsageError(f"{name} cannot be built without arguments ({summarize(error)}).") from error
    if not _adapter_for(built):
        raise UsageError(
            f"{name} must be a Flax or Equinox module, an (init, apply) pair, or a function that returns one, "
            f"but is {built!r}. In gin, write it as a reference: @MLP."
        )
    return built


def as_model(module: Any) -> Model:
    """Takes what `instantiate` returns."""
    adapt = _adapter_for(module)
    assert adapt
    model = adapt(module)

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


def _adapter_for(candidate: Any) -> Callable[[Any], Model] | None:
    # These are slow to import, and whoever holds one of their modules has imported them already.
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    is_pair = isinstance(candidate, tuple) and len(candidate) == 2
    if isinstance(candidate, Model):
        return lambda model: model
    if isinstance(candidate, linen.Module):
        return from_linen
    if nnx and isinstance(candidate, nnx.Module):
        return from_nnx
    if equinox and isinstance(candidate[0] if is_pair else candidate, equinox.Module):
        return from_equinox
    return (lambda pair: from_pair(*pair)) if is_pair and all(map(callable, candidate)) else None
