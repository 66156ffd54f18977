"""A sum tree, for prioritized replay (Schaul et al., 2016)."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.models.model import Tree

_FAN_OUT = 16


class Priorities(NamedTuple):
    """`levels` are [node, child]. The first holds the priorities, and each later one the sums of the one before."""

    levels: list[Tree]
    largest: Tree

    @classmethod
    def of(cls, values: npt.NDArray[np.floating]) -> "Priorities":
        levels: list[Tree] = []
        while not levels or len(levels[-1]) > 1:
            padded = np.zeros(math.ceil(len(values) / _FAN_OUT) * _FAN_OUT, np.float32)
            padded[: len(values)] = values
            levels.append(padded.reshape(-1, _FAN_OUT))
            values = levels[-1].sum(axis=1)
        return cls(levels, np.float32(max(levels[0].max(), 1)))

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any], capacity: int) -> "Priorities":
        """Takes what `to_saved` gave, by name, or whole levels."""
        levels = cls.of(np.zeros(capacity, np.float32)).levels
        for depth, level in reversed(list(enumerate(levels))):
            nodes = saved[f"levels/{depth}"]
            level[slice(None) if len(nodes) == len(level) else np.flatnonzero(levels[depth + 1])] = nodes
        return cls(levels, saved["largest"])

    def to_saved(self) -> "Priorities":
        """Leaves out the nodes whose sum is 0. The sums stay, since adding up again could round otherwise."""
        levels = [
            np.asarray(level)[np.flatnonzero(np.asarray(sums))] for level, sums in itertools.pairwise(self.levels)
        ]
        return Priorities([*levels, self.levels[-1]], self.largest)

    def updated(self, indices: Int[Array, " n"], values: Float[Array, " n"]) -> "Priorities":
        """Each sum is made anew from its parts, so rounding never adds up. Indices beyond the end are dropped."""
        levels, largest = [], jnp.maximum(self.largest, values.max())
        for level in self.levels:
            indices, children = jnp.divmod(indices, _FAN_OUT)
            levels.append(level.at[indices, children].set(values, mode="drop"))
            values = levels[-1].at[indices].get(mode="fill", fill_value=0).sum(axis=1)
        return Priorities(levels, largest)

    def draw(self, key: PRNGKeyArray, n: int) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
        """Returns an index from each of n equal shares of the total, and its priority."""
        rows, indices = jnp.arange(n), jnp.zeros(n, jnp.int32)
        target = (rows + jax.random.uniform(key, (n,))) / n * self.levels[-1].sum()
        for level in reversed(self.levels):
            children = level[indices]
            # By default an accelerator rounds a product's inputs to 8 or 11 bits, and small children would vanish.
            starts = jnp.matmul(children, np.triu(np.ones((_FAN_OUT, _FAN_OUT), np.float32), 1), precision="highest")
            # The last child that starts before the target, so that rounding cannot land on an empty one.
            can_be = (children > 0) & (starts <= jnp.maximum(target, 0)[:, None])
            child = jnp.where(can_be, jnp.arange(_FAN_OUT, dtype=jnp.int32)[None], 0).max(axis=1)
            indices, target = indices * _FAN_OUT + child, target - starts[rows, child]
        return indices, children[rows, child]
