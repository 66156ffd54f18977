"""What the stock language models share."""

from typing import Any

import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float, Int

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.network import StockNetwork

Tokens = Int[Array, "batch time"]
Logits = Float[Array, "batch time vocabulary"]


class LanguageModel(StockNetwork):
    """Gives logits for each token from those before it, so a sequence is its own target.

    A subclass sets up `head` and a `torso` that has `start` and `extend`.
    """

    def __call__(self, tokens: Tokens, train: bool = False) -> Logits:
        return self.extend(shift_right(check_tokens(type(self).__name__, tokens)), None, train)[0]

    def start(self, batch_size: int, length: int) -> Tree:
        """Returns an empty memory for up to `length` tokens."""
        return self.torso.start(batch_size, length)

    def extend(self, tokens: Tokens, memory: Tree, train: bool = False) -> tuple[Logits, Tree]:
        """Reads tokens on from `memory`, and gives logits for the one after each. A sequence's first is 0."""
        hidden, memory = self.torso.extend(tokens, memory, train)
        return self.head(hidden.reshape(-1, hidden.shape[-1])).reshape(*tokens.shape, -1), memory


class Embedding(linen.Module):
    vocab_size: int
    width: int
    initializer: Any = linen.initializers.normal(1.0)

    @linen.compact
    def __call__(self, tokens: Tokens) -> Float[Array, "batch time width"]:
        table = self.param("embedding", self.initializer, (self.vocab_size, self.width))
        return jnp.take(table, tokens.astype(jnp.int32), axis=0, mode="clip")


def shift_right(tokens: Tokens) -> Tokens:
    return jnp.pad(tokens, [(0, 0), (1, 0)])[:, :-1]


def check_tokens(owner: str, tokens: Tree) -> Tokens:
    if getattr(tokens, "ndim", None) != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        given = f"{tokens.dtype}{list(tokens.shape)}" if hasattr(tokens, "shape") else f"a {type(tokens).__name__}"
        raise UsageError(f"{owner} takes integer tokens of shape [batch, time], but got {given}. See text_files.")
    return tokens
