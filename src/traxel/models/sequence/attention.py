"""Multi-head attention, and the Transformer block that is built of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Bool, Float, Int

from traxel.models.network import activate

Heads = Float[Array, "batch head time depth"]
Rows = Float[Array, "batch*time width"]
"""Activations stay two-dimensional, which XLA multiplies faster on a CPU."""
Mask = Bool[Array, "#batch #head #query key"]
Positions = Int[Array, "#batch time"]


class KeysAndValues(NamedTuple):
    keys: Heads
    values: Heads


class Attention(linen.Module):
    width: int
    n_heads: int

    def setup(self) -> None:
        self.query, self.key, self.value, self.output = (linen.Dense(self.width) for _ in range(4))

    def keys_and_values(self, x: Rows, length: int) -> KeysAndValues:
        return KeysAndValues(self._heads(self.key(x), length), self._heads(self.value(x), length))

    def queries(self, x: Rows, length: int) -> Heads:
        return self._heads(self.query(x), length)

    def __call__(self, queries: Heads, attended: KeysAndValues, is_visible: Mask) -> Rows:
        keys, values = attended
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries * queries.shape[-1] ** -0.5, keys).astype(jnp.float32)
        scores = jnp.where(is_visible, scores, -1e30)
        # Softmax, but dividing after the product, where there are fewer numbers.
        shares = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=3, keepdims=True)))
        mixed = jnp.einsum("bhqk,bhkd->bhqd", shares.astype(values.dtype), values)
        mixed = (mixed / shares.sum(axis=3, keepdims=True)).astype(values.dtype)
        return self.output(mixed.swapaxes(1, 2).reshape(-1, self.width))

    @linen.nowrap
    def _heads(self, x: Rows, length: int) -> Heads:
        return x.reshape(-1, length, self.n_heads, self.width // self.n_heads).swapaxes(1, 2)


class Block(linen.Module):
    """Self-attention, cross-attention if it is given a source, and a feed-forward layer; each after a norm."""

    width: int
    d_ff: int
    n_heads: int
    dropout_rate: float
    activation: Any

    def setup(self) -> None:
        self.attention_norm, self.cross_attention_norm, self.dense_norm = (linen.LayerNorm() for _ in range(3))
        self.attention, self.cross_attention = (Attention(self.width, self.n_heads) for _ in range(2))
        self.dense_0, self.dense_1 = linen.Dense(self.d_ff), linen.Dense(self.width)
        self.dropout = linen.Dropout(self.dropout_rate)

    def __call__(
        self,
        x: Rows,
        positions: Positions,
        is_visible: Mask,
        past: KeysAndValues | None,
        train: bool,
        source: tuple[KeysAndValues, Mask] | None = None,
    ) -> tuple[Rows, Any]:
        """Also returns `past`, with the keys and values of `x` written at its positions."""
        length, normed = positions.shape[1], self.attention_norm(x)
        queries, attended = self.attention.queries(normed, length), self.attention.keys_and_values(normed, length)
        if past is not None:
            attended = past = jax.tree.map(lambda old, new: _write(old, new, positions), past, attended)
        x = x + self.dropout(self.attention(queries, attended, is_visible), not train)
        if source is not None:
            queries = self.cross_attention.queries(self.cross_attention_norm(x), length)
            x = x + self.dropout(self.cross_attention(queries, *source), not train)
        wide = activate(self.activation, self.dense_0(self.dense_norm(x)))
        return x + self.dropout(self.dense_1(wide), not train), past


def causal_mask(positions: Positions, past: KeysAndValues | None) -> Mask:
    n_keys = positions.shape[1] if past is None else past.keys.shape[2]
    return jnp.arange(n_keys)[None, None, None] <= positions[:, None, :, None]


def _write(cache: Heads, new: Heads, positions: Positions) -> Heads:
    if positions.shape[0] == 1:
        return jax.lax.dynamic_update_slice_in_dim(cache, new.astype(cache.dtype), positions[0, 0], axis=2)
    return jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(
        cache, new.astype(cache.dtype), positions[:, 0], 1
    )
