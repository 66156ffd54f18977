"""The recurrent language model."""

from typing import Annotated, Any

import jax.numpy as jnp
import optax
from flax import linen
from jaxtyping import Array, Float

from traxel.models.sequence.language_model import Embedding, LanguageModel, Tokens
from traxel.settings import checks
from traxel.settings.checks import Count, Fraction

_CELLS = {"lstm": linen.OptimizedLSTMCell, "gru": linen.GRUCell}


class RNNLM(LanguageModel):
    """A recurrent language model: an embedding and LSTM or GRU layers, the `torso`, and a linear `head`.

    Attributes:
      vocab_size: The number of different tokens.
      d_model: The width of the embedding and of each layer.
      n_layers: The number of recurrent layers.
      rnn_cell: 'lstm' or 'gru'.
      dropout: The dropout rate.
    """

    vocab_size: Count
    d_model: Count = 512
    n_layers: Count = 2
    rnn_cell: Annotated[str, checks.one_of(_CELLS)] = "lstm"
    dropout: Fraction = 0.1

    def setup(self) -> None:
        self.torso = _Stack(self.vocab_size, self.d_model, self.n_layers, self.rnn_cell, self.dropout)
        self.head = linen.Dense(self.vocab_size)


class _Stack(linen.Module):
    vocab_size: int
    width: int
    n_layers: int
    cell: str
    dropout: float

    @linen.nowrap
    def start(self, batch_size: int, length: int) -> Any:
        zeros = jnp.zeros((batch_size, self.width))
        return ((zeros, zeros) if self.cell == "lstm" else zeros,) * self.n_layers

    @linen.compact
    def extend(self, tokens: Tokens, memory: Any, train: bool) -> tuple[Float[Array, "batch time width"], Any]:
        drop = linen.Dropout(self.dropout, deterministic=not train, name="dropout")
        x, carries = drop(Embedding(self.vocab_size, self.width, name="input")(tokens)), []
        for index, carry in enumerate(memory or self.start(*tokens.shape)):
            layer = linen.RNN(_CELLS[self.cell](self.width, name=f"layer_{index}"), return_carry=True)
            carry, x = layer(x, initial_carry=optax.tree.cast(carry, x.dtype))
            x = drop(x)
            carries.append(carry)
        return x, tuple(carries)
