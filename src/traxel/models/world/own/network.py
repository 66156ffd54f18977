"""A network of any framework, inside one of the stock world models."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import linen

from traxel.models.adapters import as_model
from traxel.models.model import Tree
from traxel.models.names import names_of

_STATE = "state"
_NAME = "network"
_SHAKE = 0.1
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True, eq=False)
class OwnNetwork:
    """Holds what `instantiate` returns, where linen will not take it for a layer.

    Attributes:
      stored: The export that `module` was rebuilt from, if it was.
      encoder: For an export, another that gives only the `features`. The gradient of an export runs all of it.
    """

    module: Any
    stored: dict[str, Any] | None = None
    encoder: "OwnNetwork | None" = None

    def call_in(self, owner: linen.Module, inputs: Tree, train: bool) -> Tree:
        """Keeps its arrays among those of `owner`, whose method is compact. An export's have the same names."""
        model = as_model(self.module)
        shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), inputs))
        first = functools.cache(lambda: model.init(owner.make_rng("params"), inputs))

        def held(collection: str, index: int) -> Tree:
            if not (names := names_of(shapes[index])):
                return shapes[index]
            named = owner.variable(collection, _NAME, lambda: _by_name(first()[index])).value
            return jax.tree.unflatten(jax.tree.structure(shapes[index]), [named[name] for name in names])

        key = owner.make_rng("dropout") if train else jax.random.key(0)
        outputs, state = model.apply(held("params", 0), held(_STATE, 1), inputs, key, train)
        if train and jax.tree.leaves(state):
            owner.put_variable(_STATE, _NAME, _by_name(state))
        return outputs

    def output_shapes(self, inputs: Tree) -> Tree:
        model, key = as_model(self.module), jax.random.key(0)
        return jax.eval_shape(lambda: model.apply(*model.init(key, inputs), inputs, key, False)[0])

    def probe(self, inputs: Tree) -> Tree:
        """Returns its outputs with random weights, since a layer that starts at zero would hide what they depend on."""
        model, key, rng = as_model(self.module), jax.random.key(0), np.random.default_rng(0)

        def shaken(inputs: Tree) -> Tree:
            weights, state = model.init(key, inputs)
            weights = jax.tree.map(lambda x: x + rng.normal(0, _SHAKE, x.shape).astype(x.dtype), weights)
            return model.apply(weights, state, inputs, key, False)[0]

        return jax.device_get(jax.jit(shaken)(inputs))


def are_alike(pair: Sequence[Any]) -> bool:
    return np.allclose(np.float32(pair[0]), np.float32(pair[1]), _ROUNDING, _ROUNDING, equal_nan=True)


def _by_name(tree: Tree) -> dict[str, Any]:
    return dict(zip(names_of(tree), jax.tree.leaves(tree), strict=True))
