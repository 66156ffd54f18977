"""Random orders without sorting, which takes a fifth of a compiled PPO epoch on a CPU."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

_N_ROUNDS = 8  # With fewer, items that start in one row stay together more often than by chance.


def random_orders(key: PRNGKeyArray, n_orders: int, n_items: int) -> Int[Array, "n_orders n_items"]:
    """Returns a permutation of 0..n_items-1 in each row.

    The items are laid out in a square. Each round rotates every row by a random amount and transposes,
    which is a Feistel network and so one-to-one. An item that lands in a spare cell goes round again.
    """
    side = math.isqrt(n_items - 1) + 1
    shifts = (jax.random.bits(key, (n_orders, _N_ROUNDS, side), jnp.uint32) % side).astype(jnp.int32)

    def permute(shifts: Array) -> Array:
        def rotate(cell: tuple[Array, Array], shift: Array) -> tuple[tuple[Array, Array], None]:
            row, column = cell
            return ((column + shift[row]) % side, row), None

        (row, column), _ = jax.lax.scan(rotate, jnp.divmod(jnp.arange(side**2, dtype=jnp.int32), side), shifts)
        landing = row * side + column
        return jax.lax.while_loop(
            lambda order: (order >= n_items).any(),
            lambda order: jnp.where(order >= n_items, landing[order], order),
            landing[:n_items],
        )

    return jax.vmap(permute)(shifts)
