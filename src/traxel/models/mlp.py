"""The multilayer perceptron."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float

from traxel.models.contract import Tree
from traxel.settings import checks

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}

KERNEL_INITIALIZERS = {
    "lecun_normal": jax.nn.initializers.lecun_normal(),
    "orthogonal": jax.nn.initializers.orthogonal(2**0.5),
    "fan_in_uniform": jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
}


class MLP(linen.Module):
    """Dense layers over the flattened input. The leaves of a dict or tuple are joined first.

    Attributes:
      layer_widths: Each layer's width; the last is the output's.
      activation_fn: A name from `ACTIVATIONS`, or any function.
      out_activation: Whether the last layer is activated too, as the body of a policy should be.
      dropout: The share of each activated layer's units to drop while training.
      kernel_init: A name from `KERNEL_INITIALIZERS`.
    """

    layer_widths: Sequence[int] = (128, 64)
    activation_fn: str | Callable[[Array], Array] = "relu"
    out_activation: bool = False
    dropout: float = 0.0
    kernel_init: str = "lecun_normal"

    def __post_init__(self) -> None:
        self.layer_widths = checks.tuple_of(checks.check_count)("MLP.layer_widths", self.layer_widths)
        self.activation_fn = _check_activation(self.activation_fn)
        checks.flag("MLP.out_activation", self.out_activation)
        checks.number(0, 1)("MLP.dropout", self.dropout)
        checks.one_of(KERNEL_INITIALIZERS)("MLP.kernel_init", self.kernel_init)
        super().__post_init__()

    @linen.compact
    def __call__(self, inputs: Tree, train: bool = False) -> Float[Array, "batch width"]:
        activate = self.activation_fn if callable(self.activation_fn) else ACTIVATIONS[self.activation_fn]
        x = flatten_features(inputs)
        for index, width in enumerate(self.layer_widths):
            x = linen.Dense(width, kernel_init=KERNEL_INITIALIZERS[self.kernel_init], name=f"dense_{index}")(x)
            if self.out_activation or index < len(self.layer_widths) - 1:
                x = linen.Dropout(self.dropout, name=f"dropout_{index}")(activate(x), deterministic=not train)
        return x


def flatten_features(inputs: Tree) -> Float[Array, "batch features"]:
    return jnp.concatenate([jnp.reshape(leaf, (leaf.shape[0], -1)) for leaf in jax.tree.leaves(inputs)], axis=1)


def _check_activation(activation: Any) -> Any:
    """Prefers a function's name, which a checkpoint can hold."""
    if callable(activation):
        return next((name for name, function in ACTIVATIONS.items() if function is activation), activation)
    return checks.one_of(ACTIVATIONS)("MLP.activation_fn", activation)
