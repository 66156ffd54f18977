"""The base of the stock networks."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array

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
    "glorot_uniform": jax.nn.initializers.glorot_uniform(),
    "fan_in_uniform": jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
}


def _check_activation(name: str, activation: Any) -> Any:
    """Prefers a function's name, which a checkpoint can hold."""
    if callable(activation):
        return next((known for known, function in ACTIVATIONS.items() if function is activation), activation)
    return checks.one_of(ACTIVATIONS)(name, activation)


Activation = Annotated[str | Callable[[Array], Array], _check_activation]
Initializer = Annotated[str, checks.one_of(KERNEL_INITIALIZERS)]
Sizes = Annotated[Any, checks.tuple_of(checks.check_count)]


def activate(activation: Activation, x: Array) -> Array:
    return activation(x) if callable(activation) else ACTIVATIONS[activation](x)


class StockNetwork(linen.Module):
    """A module whose fields are checked on creation, as those of `Settings` are."""

    def __post_init__(self) -> None:
        for name, check in checks.checks_of(type(self)).items():  # type: ignore[arg-type]
            setattr(self, name, check(f"{type(self).__name__}.{name}", getattr(self, name)))
        super().__post_init__()
