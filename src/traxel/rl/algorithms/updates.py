"""What the algorithms have in common."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.quick_random import neighbouring_key
from traxel.rl.types import Metrics, PerSample
from traxel.trainer.schedules.scheduled import Scalar


def repeat(
    update: Callable[[Tree, PRNGKeyArray], tuple[Tree, Metrics]], state: Tree, key: PRNGKeyArray, n: int | Array
) -> tuple[Tree, Metrics]:
    """Makes n updates, each with a key of its own. The metrics are their means, or zeros if there were none."""

    def advance(index: Array, carried: tuple[Tree, Metrics]) -> tuple[Tree, Metrics]:
        state, metrics = update(carried[0], neighbouring_key(key, 0, index + 1))
        return state, optax.tree.add(carried[1], metrics)

    zeros = optax.tree.zeros_like(jax.eval_shape(update, state, key)[1])
    state, totals = jax.lax.fori_loop(0, n, advance, (state, zeros))
    return state, {tag: total / jnp.maximum(n, 1) for tag, total in totals.items()}


def mean_where(values: PerSample, mask: Array) -> Scalar:
    """0 if the mask is all false."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)
