"""Causal self-attention, with a cache of keys and values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float, Int

Heads = Float[Array, "batch head time depth"]
Rows = Float[Array, "batch*time width"]
"""Activations stay two-dimensional, which XLA multiplies faster on a CPU."""


class KeysAndValues(NamedTuple):
    keys: Heads
    values: Heads


class CausalAttention(linen.Module):
    n_heads: int

    @linen.compact
    def __call__(
        self, x: Rows, positions: Int[Array, "#batch time"], past: KeysAndValues | None
    ) -> tuple[Rows, KeysAndValues | None]:
        width, length = x.shape[1], positions.shape[1]
        queries, keys, values = (
            linen.Dense(width, name=name)(x).reshape(-1, length, self.n_heads, width // self.n_heads).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        if past is not None:
            keys, values = past = KeysAndValues(
                _write(past.keys, keys, positions), _write(past.values, values, positions)
            )
        is_visible = jnp.arange(keys.shape[2])[None, None, None] <= positions[:, None, :, None]
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries * queries.shape[-1] ** -0.5, keys).astype(jnp.float32)
        scores = jnp.where(is_visible, scores, -1e30)
        # Softmax, but dividing after the product, where there are fewer numbers.
        shares = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=3, keepdims=True)))
        mixed = jnp.einsum("bhqk,bhkd->bhqd", shares.astype(values.dtype), values)
        mixed = (mixed / shares.sum(axis=3, keepdims=True)).astype(values.dtype)
        return linen.Dense(width, name="output")(mixed.swapaxes(1, 2).reshape(x.shape)), past


def _write(cache: Heads, new: Heads, positions: Int[Array, "#batch time"]) -> Heads:
    if positions.shape[0] == 1:
        return jax.lax.dynamic_update_slice_in_dim(cache, new.astype(cache.dtype), positions[0, 0], axis=2)
    return jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(
        cache, new.astype(cache.dtype), positions[:, 0], 1
    )
