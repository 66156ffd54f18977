"""The decoder-only Transformer, as Trax builds it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.network import Activation, StockNetwork
from traxel.models.sequence.attention import Block, KeysAndValues, causal_mask
from traxel.models.sequence.language_model import Embedding, LanguageModel, check_tokens
from traxel.settings.checks import Count, Fraction, OptionalCount
from traxel.settings.describe import arguments_of
from traxel.settings.documentation import documented

Hidden = Float[Array, "batch time d_model"]


class Cache(NamedTuple):
    """What has been read so far. `length` is one number for all rows, or one for each."""

    layers: tuple[KeysAndValues, ...]
    length: Int[Array, "#batch"]


class TransformerDecoder(StockNetwork):
    """An embedding, learned positions, causal pre-norm blocks and a last norm. It does not shift its input.

    Attributes:
      vocab_size: The number of different tokens. None takes vectors, [batch, time, width], through a linear layer.
      d_model: The width of the embedding and of each block.
      d_ff: The width of each feed-forward layer.
      n_layers: The number of blocks.
      n_heads: The number of attention heads.
      max_len: The length of the longest sequence.
      dropout: The dropout rate of the embedding, and of what each attention and feed-forward layer adds.
      ff_activation (str | Callable): The feed-forward layers' activation: 'relu', 'tanh', 'gelu', 'silu', 'elu', or a
        function.
    """

    vocab_size: OptionalCount = None
    d_model: Count = 512
    d_ff: Count = 2048
    n_layers: Count = 6
    n_heads: Count = 8
    max_len: Count = 2048
    dropout: Fraction = 0.1
    ff_activation: Activation = "relu"

    def __call__(self, inputs: Any, train: bool = False) -> Hidden:
        return self.extend(inputs, None, train)[0]

    @linen.nowrap
    def start(self, batch_size: int, length: int) -> Cache:
        """Returns an empty cache for up to `length` inputs."""
        check_sizes(self.d_model, self.n_heads, self.max_len, length)
        return empty_cache(self.n_layers, batch_size, self.n_heads, length, self.d_model)

    @linen.compact
    def extend(self, inputs: Any, cache: Cache | None, train: bool = False) -> tuple[Hidden, Cache | None]:
        """Reads inputs on from those in `cache`, which must have room for them."""
        x = self._embed(inputs)
        length = x.shape[1]
        check_sizes(self.d_model, self.n_heads, self.max_len, length)
        table = self.param("positions", self._first_positions)
        positions = jnp.arange(length)[None] + (0 if cache is None else cache.length[:, None])
        x = linen.Dropout(self.dropout, name="dropout")(x, deterministic=not train)
        rows = (x + (table[None, :length] if cache is None else jnp.asarray(table)[positions])).reshape(
            -1, self.d_model
        )
        layers, is_visible = [], causal_mask(positions, None if cache is None else cache.layers[0])
        for index in range(self.n_layers):
            block = Block(
                self.d_model, self.d_ff, self.n_heads, self.dropout, self.ff_activation, name=f"block_{index}"
            )
            rows, layer = block(rows, positions, is_visible, None if cache is None else cache.layers[index], train)
            layers.append(layer)
        hidden = linen.LayerNorm(name="norm")(rows).reshape(x.shape)
        return hidden, None if cache is None else Cache(tuple(layers), cache.length + length)

    @linen.nowrap
    def _embed(self, inputs: Any) -> Hidden:
        if self.vocab_size:
            return self._embedding(self.vocab_size)(check_tokens("TransformerDecoder", inputs))
        if getattr(inputs, "ndim", None) != 3:
            raise UsageError("TransformerDecoder takes vectors as [batch, time, width]. For tokens, set vocab_size.")
        return linen.Dense(self.d_model, name="input")(inputs)

    @linen.nowrap
    def _embedding(self, vocab_size: int) -> Embedding:
        return Embedding(vocab_size, self.d_model, name="input")

    @linen.nowrap
    def _first_positions(self, key: PRNGKeyArray) -> Float[Array, "max_len d_model"]:
        return sinusoids(self.max_len, self.d_model)


@documented(TransformerDecoder)
class TransformerLM(LanguageModel):
    """A Transformer language model: a shift to the right, a `TransformerDecoder` as `torso`, and a linear `head`.

    Attributes:
      vocab_size: The number of different tokens.
    """

    vocab_size: Count
    d_model: Count = TransformerDecoder.d_model
    d_ff: Count = TransformerDecoder.d_ff
    n_layers: Count = TransformerDecoder.n_layers
    n_heads: Count = TransformerDecoder.n_heads
    max_len: Count = TransformerDecoder.max_len
    dropout: Fraction = TransformerDecoder.dropout
    ff_activation: Activation = TransformerDecoder.ff_activation

    def setup(self) -> None:
        self.torso = TransformerDecoder(**arguments_of(self))
        self.head = linen.Dense(self.vocab_size)


def check_sizes(d_model: int, n_heads: int, max_len: int, length: int) -> None:
    if d_model % n_heads:
        raise UsageError(f"d_model {d_model} does not divide into {n_heads} heads. Change n_heads.")
    if length > max_len:
        raise UsageError(f"max_len is {max_len}, but a sequence has length {length}. Raise it, or cut that.")


def empty_cache(n_layers: int, batch_size: int, n_heads: int, length: int, d_model: int) -> Cache:
    shape = batch_size, n_heads, length, d_model // n_heads
    layers = tuple(KeysAndValues(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(n_layers))
    return Cache(layers, jnp.zeros(1, jnp.int32))


def sinusoids(length: int, width: int) -> Float[Array, "length width"]:
    columns = np.arange(width)
    angles = np.outer(np.arange(length), 10_000.0 ** -((columns - columns % 2) / width))
    return jnp.asarray(np.where(columns % 2, np.cos(angles), np.sin(angles)), jnp.float32)
