"""A model that is given as a function of a random key."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
from jaxtyping import PRNGKeyArray

_KEY_NAMES = ("key", "rng", "rngs")


@dataclasses.dataclass(frozen=True)
class Seeded:
    """`module` is one that `function` has made. It gives the structure, and its weights are never used."""

    function: Callable[..., Any]
    parameter: str
    module: Any = None

    @classmethod
    def of(cls, function: Callable[..., Any], parameter: str) -> Self:
        return cls(function, parameter, cls(function, parameter).build(jax.random.key(0)))

    def build(self, key: PRNGKeyArray) -> Any:
        if self.parameter != "rngs":
            return self.function(**{self.parameter: key})
        from flax import nnx

        return self.function(rngs=nnx.Rngs(key))


def key_parameter(make: Callable[..., Any]) -> str | None:
    """Returns the one that is named as a key, or else a function's only one."""
    inner = make.func if isinstance(make, functools.partial) else make
    # The metaclasses of NNX and Equinox hide a class's own signature.
    names = list(inspect.signature(inner.__init__ if inspect.isclass(inner) else make).parameters)
    only = names[0] if len(names) == 1 and not inspect.isclass(inner) else None
    return next((name for name in names if name in _KEY_NAMES), only)
