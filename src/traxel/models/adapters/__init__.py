"""Adapts users' models to the init/apply contract."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import PRNGKeyArray

from traxel.errors import TraxelError, UsageError, summarize
from traxel.models.adapters.equinox_modules import from_equinox
from traxel.models.adapters.flax_linen import from_linen
from traxel.models.adapters.flax_nnx import from_nnx
from traxel.models.adapters.pairs import from_pair
from traxel.models.adapters.seeded import Seeded, key_parameter
from traxel.models.model import Model, Tree
from traxel.models.names import covered, names_of, places_of

Adapter = Callable[[Any, Collection[str]], Model]
"""Takes a module, and the names of its state whose layers stay in evaluation mode."""


def instantiate(name: str, model: Any) -> Any:
    """Returns the model itself, calling `model` first if it is a class or a function that makes one.

    A function of a key comes back as a `Seeded`, so that each run's seed chooses its weights.
    """
    if _adapter_for(model) or not callable(model):
        return _checked(name, model)
    try:
        built = model()
    except TypeError as error:
        if (parameter := key_parameter(model)) is None:
            raise UsageError(
                f"{name} cannot be built without arguments ({summarize(error)}). "
                "Give it all of them but `key` or `rngs`, or give the module itself."
            ) from error
        try:
            seeded = Seeded.of(model, parameter)
        except Exception as failure:
            raise UsageError(
                f"{name} cannot be built without arguments, nor from a random key as {parameter!r} "
                f"({summarize(failure)}). Give it its other arguments."
            ) from failure
        # A linen module holds no weights, so the key has nothing to choose.
        return seeded.module if isinstance(_checked(name, seeded.module), linen.Module) else seeded
    return _checked(name, built)


def as_model(module: Any, frozen: Sequence[str] = ()) -> Model:
    """Takes what `instantiate` returns. Layers that the patterns in `frozen` name keep their state as it is."""
    model = _adapted(module, ())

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

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        if not train:
            return model.apply(weights, state, inputs, key, False)
        names = names_of(state)
        held = set(covered(frozen, places_of(names_of(weights), names))).intersection(names)
        outputs, new_state = (_adapted(module, held) if held else model).apply(weights, state, inputs, key, True)
        _check_same_form(state, new_state)
        arrays = zip(names, jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
        kept = [old if name in held else new for name, old, new in arrays]
        return outputs, jax.tree.unflatten(jax.tree.structure(state), kept)

    return Model(init, apply)


def _checked(name: str, built: Any) -> Any:
    if not _adapter_for(built):
        raise UsageError(
            f"{name} must be a Flax or Equinox module, an (init, apply) pair, or a function that returns one, "
            f"but is {built!r}. In gin, write it as a reference: @MLP."
        )
    return built


def _check_same_form(state: Tree, new_state: Tree) -> None:
    before, after = (
        {name: list(jnp.shape(leaf)) for name, leaf in zip(names_of(tree), jax.tree.leaves(tree), strict=True)}
        for tree in (state, new_state)
    )
    for name in after | before:
        if before.get(name) != after.get(name):
            raise UsageError(
                f"The model's state {name!r} is {before.get(name, 'absent')} before a call in training, and "
                f"{after.get(name, 'absent')} after it. Keep the same arrays, of the same shapes, for any batch."
            )


def _adapted(module: Any, held: Collection[str]) -> Model:
    adapt = _adapter_for(module)
    assert adapt
    return adapt(module, held)


def _from_seeded(seeded: Seeded, held: Collection[str]) -> Model:
    def init(key: PRNGKeyArray, inputs: Tree) -> tuple[Tree, Tree]:
        return _adapted(seeded.build(key), held).init(jax.random.fold_in(key, 1), inputs)

    return Model(init, _adapted(seeded.module, held).apply)


def _adapter_for(candidate: Any) -> Adapter | None:
    # These are slow to import, and whoever holds one of their modules has imported them already.
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    is_pair = isinstance(candidate, tuple) and len(candidate) == 2
    if isinstance(candidate, Model):
        return lambda model, held: model
    if isinstance(candidate, Seeded):
        return _from_seeded
    if isinstance(candidate, linen.Module):
        return from_linen
    if nnx and isinstance(candidate, nnx.Module):
        return from_nnx
    if equinox and isinstance(candidate[0] if is_pair else candidate, equinox.Module):
        return from_equinox
    return (lambda pair, held: from_pair(*pair)) if is_pair and all(map(callable, candidate)) else None
