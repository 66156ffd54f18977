"""The encoder-decoder Transformer, as Trax builds it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float

from traxel.errors import UsageError
from traxel.models.network import Activation, StockNetwork
from traxel.models.sequence.attention import Block, KeysAndValues, Mask, Positions, Rows, causal_mask
from traxel.models.sequence.language_model import Embedding, Logits, Tokens, check_tokens, shift_right
from traxel.models.sequence.transformer import Cache, TransformerDecoder, check_sizes, empty_cache, sinusoids
from traxel.settings.checks import Count, Fraction, OptionalCount
from traxel.settings.documentation import documented


class Encoded(NamedTuple):
    """A batch of sources, as each decoder block attends to it."""

    layers: tuple[KeysAndValues, ...]
    is_visible: Mask


@documented(TransformerDecoder)
class Transformer(StockNetwork):
    """An encoder-decoder Transformer, for translation and other sequence-to-sequence tasks.

    It maps `(source, target)` to the logits for each target token, given the source and the target tokens before it.
    Token 0 of a source is padding. Its parts are the `embedding`, `encoder`, `decoder` and `head`.

    Attributes:
      input_vocab_size: The number of different source tokens.
      output_vocab_size: The number of different target tokens, which then have a `target_embedding` of their own. None
        means that both sides share one vocabulary and one embedding.
      n_encoder_layers: The number of encoder blocks.
      n_decoder_layers: The number of decoder blocks.
    """

    input_vocab_size: Count
    output_vocab_size: OptionalCount = None
    d_model: Count = TransformerDecoder.d_model
    d_ff: Count = TransformerDecoder.d_ff
    n_encoder_layers: Count = TransformerDecoder.n_layers
    n_decoder_layers: Count = TransformerDecoder.n_layers
    n_heads: Count = TransformerDecoder.n_heads
    max_len: Count = TransformerDecoder.max_len
    dropout: Fraction = TransformerDecoder.dropout
    ff_activation: Activation = TransformerDecoder.ff_activation

    def setup(self) -> None:
        block = self.d_model, self.d_ff, self.n_heads, self.dropout, self.ff_activation
        self.embedding = Embedding(self.input_vocab_size, self.d_model)
        self.target_embedding = (
            Embedding(self.output_vocab_size, self.d_model) if self.output_vocab_size else self.embedding
        )
        self.encoder = _Stack(self.n_encoder_layers, self.max_len, *block)
        self.decoder = _Stack(self.n_decoder_layers, self.max_len, *block)
        self.head = linen.Dense(self.output_vocab_size or self.input_vocab_size)

    def __call__(self, pair: tuple[Tokens, Tokens], train: bool = False) -> Logits:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError("Transformer takes two arrays of tokens, (source, target). See paired_text_files.")
        source, target = (check_tokens("Transformer", tokens) for tokens in pair)
        return self.extend(shift_right(target), None, self.encode(source, train), train)[0]

    def encode(self, source: Tokens, train: bool = False) -> Encoded:
        """Reads the sources, once for all steps of decoding."""
        length, is_visible = source.shape[1], (source != 0)[:, None, None]
        rows, _ = self.encoder(self.embedding(source), jnp.arange(length)[None], is_visible, None, None, train)
        layers = tuple(block.cross_attention.keys_and_values(rows, length) for block in self.decoder.block)
        return Encoded(layers, is_visible)

    @linen.nowrap
    def start(self, batch_size: int, length: int) -> Cache:
        """Returns an empty cache for up to `length` target tokens."""
        return empty_cache(self.n_decoder_layers, batch_size, self.n_heads, length, self.d_model)

    def extend(
        self, tokens: Tokens, cache: Cache | None, encoded: Encoded, train: bool = False
    ) -> tuple[Logits, Cache | None]:
        """Reads target tokens on from `cache`, and gives logits for the one after each. A target's first is 0."""
        positions = jnp.arange(tokens.shape[1])[None] + (0 if cache is None else cache.length[:, None])
        is_visible = causal_mask(positions, None if cache is None else cache.layers[0])
        rows, cache = self.decoder(self.target_embedding(tokens), positions, is_visible, cache, encoded, train)
        return self.head(rows).reshape(*tokens.shape, -1), cache


class _Stack(linen.Module):
    """Learned positions, blocks and a last norm."""

    n_layers: int
    max_len: int
    width: int
    d_ff: int
    n_heads: int
    dropout_rate: float
    activation: Any

    def setup(self) -> None:
        sizes = self.width, self.d_ff, self.n_heads
        self.positions = self.param("positions", lambda key: sinusoids(self.max_len, self.width))
        self.block = [Block(*sizes, self.dropout_rate, self.activation) for _ in range(self.n_layers)]
        self.dropout, self.norm = linen.Dropout(self.dropout_rate), linen.LayerNorm()

    def __call__(
        self,
        x: Float[Array, "batch time width"],
        positions: Positions,
        is_visible: Mask,
        cache: Cache | None,
        encoded: Encoded | None,
        train: bool,
    ) -> tuple[Rows, Cache | None]:
        length = x.shape[1]
        check_sizes(self.width, self.n_heads, self.max_len, length)
        table = self.positions[None, :length] if cache is None else jnp.asarray(self.positions)[positions]
        rows, layers = (self.dropout(x, not train) + table).reshape(-1, self.width), []
        for index, block in enumerate(self.block):
            source = None if encoded is None else (encoded.layers[index], encoded.is_visible)
            rows, past = block(rows, positions, is_visible, cache and cache.layers[index], train, source)
            layers.append(past)
        return self.norm(rows), cache and Cache(tuple(layers), cache.length + length)
