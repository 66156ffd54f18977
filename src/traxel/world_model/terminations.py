"""The usual kind of `done_fn`, in a form that gin can give."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Annotated, Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Settings


def _check_ranges(name: str, value: Any) -> dict[int, tuple[float, float]]:
    def is_range(pair: Any) -> bool:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        return is_pair and all(isinstance(bound, numbers.Real) for bound in pair) and pair[0] < pair[1]

    if not value or not isinstance(value, Mapping) or not all(map(is_range, value.values())):
        raise UsageError(f"{name} must map indices to (low, high), as {{1: (-0.2, 0.2)}} does, but is {value!r}.")
    return {
        checks.check_natural(f"An index in {name}", i): (float(low), float(high)) for i, (low, high) in value.items()
    }


@dataclasses.dataclass(frozen=True)
class DoneOutside(Settings):
    """A `done_fn` for vectors, which ends an episode once an element is no longer strictly inside its range.

    Attributes:
      ranges (dict[int, tuple[float, float]]): The allowed (low, high) by the element's index. A bound may be infinite.
    """

    ranges: Annotated[Any, _check_ranges]

    def __call__(self, previous: Any, observations: Float[Array, "batch element"]) -> Bool[Array, " batch"]:
        if getattr(observations, "ndim", None) != 2 or max(self.ranges) >= observations.shape[1]:
            raise UsageError(f"DoneOutside needs observations that are vectors, with an element {max(self.ranges)}")
        inside = [(low < observations[:, i]) & (observations[:, i] < high) for i, (low, high) in self.ranges.items()]
        return ~jnp.stack(inside).all(axis=0)
