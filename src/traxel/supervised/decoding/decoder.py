"""Turns a model into the step that a search takes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from traxel.models import Transformer
from traxel.models.model import Model, Tree
from traxel.models.sequence.language_model import LanguageModel, Tokens, shift_right
from traxel.supervised.decoding import search
from traxel.supervised.decoding.search import Sequences, Step
from traxel.trainer.distributed.devices import as_key

Network = tuple[Tree, Tree]
"""The weights and the model state."""


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    """Pure functions. A stock model reads each token once, through its cache; any other reads all for each.

    Attributes:
      vocab_size: Only tokens below this are chosen. None allows all.
      trained_length: That of the training sequences.
      buckets: The lengths that an encoder-decoder's pairs were padded to.
    """

    module: Any
    model: Model
    vocab_size: int | None
    trained_length: int
    buckets: Sequence[int] = ()

    def default_limit(self, source_length: Any) -> Any:
        """Returns how many tokens an encoder-decoder may give for a source, or for each of several."""
        if not isinstance(self.module, Transformer):
            return 0 * source_length + self.trained_length
        return (2 * source_length).clip(self.trained_length, self.module.max_len)

    def sample(
        self,
        network: Network,
        source: Tokens | None,
        prompts: Sequences,
        end_token: Any,
        keys: Any,
        temperature: Any,
        top_k: int | None = None,
    ) -> Sequences:
        opened = self._open(network, source, prompts, 1)
        return search.sample(*opened, prompts, end_token, as_key(keys), temperature, top_k)

    def beam_search(
        self,
        network: Network,
        source: Tokens | None,
        prompts: Sequences,
        end_token: Any,
        length_penalty: Any,
        n_beams: int,
    ) -> Sequences:
        opened = self._open(network, source, prompts, n_beams)
        return search.beam_search(*opened, prompts, end_token, n_beams, length_penalty)

    def _open(
        self, network: Network, source: Tokens | None, prompts: Sequences, n_copies: int
    ) -> tuple[Step, Tree, Array]:
        """Returns the step, its empty cache and its first position, with `n_copies` rows for each prompt."""
        module, variables, (n_prompts, length) = self.module, {"params": network[0]}, prompts.tokens.shape
        has_cache = isinstance(module, LanguageModel | Transformer)
        read = () if source is None else (module.apply(variables, source, method="encode") if has_cache else source,)
        read = jax.tree.map(lambda leaf: leaf.repeat(n_copies, axis=0), read)

        def step(tokens: Tokens, at: Array, cache: Tree) -> tuple[Array, Tree]:
            if has_cache:
                logits, cache = module.apply(variables, shift_right(tokens)[:, at, None], cache, *read, method="extend")
            else:
                logits = self._of_pair(network, read[0], tokens, at) if read else self._logits(network, tokens, at)
            return logits[:, 0, : self.vocab_size].astype(jnp.float32), cache

        if has_cache:
            return step, module.apply(variables, n_prompts * n_copies, length, method="start"), jnp.int32(0)
        return step, (), prompts.start.min()

    def _of_pair(self, network: Network, source: Tokens, target: Tokens, at: Array) -> Array:
        """The model may not mask its padding, so both sides get the least bucket that holds them, as in training."""
        lengths = [size for size in self.buckets if source.shape[1] <= size < target.shape[1]] + [target.shape[1]]
        target = target.at[:, at].set(1)  # Nor may the position that it predicts look like padding.

        def at_length(size: int) -> Array:
            return self._logits(network, (jnp.pad(source, [(0, 0), (0, size - source.shape[1])]), target[:, :size]), at)

        return jax.lax.switch((at >= jnp.array(lengths)).sum(), [functools.partial(at_length, x) for x in lengths])

    def _logits(self, network: Network, inputs: Tree, at: Array) -> Array:
        return self.model.apply(*network, inputs, jax.random.key(0), False)[0][:, at, None]
