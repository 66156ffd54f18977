"""Draws tokens from a language model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from traxel.errors import UsageError
from traxel.models.language_model import LanguageModel, Tokens, shift_right
from traxel.models.model import Model, Tree
from traxel.seeds import KeyData, derive_key
from traxel.settings.checks import Natural, NonNegative, OptionalCount, Settings
from traxel.trainer.distributed.devices import as_key


@dataclasses.dataclass(frozen=True)
class SampleSettings(Settings):
    """Sampling.

    Attributes:
      n_tokens: How many tokens to add to the prompt.
      temperature: Divides the logits. 0 is greedy.
      top_k: Draws only among this many of the likeliest tokens.
      seed: The seed for sampling.
    """

    n_tokens: Natural = 200
    temperature: NonNegative = 1.0
    top_k: OptionalCount = None
    seed: Natural = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k and not self.temperature:
            raise UsageError("top_k would be ignored, because temperature 0 always takes the likeliest. Leave one out.")


class Sampler:
    """Works in a window as long as the sequences of training. When that is full, its later half starts the next.

    A stock model reads each token once, through its cache. Any other reads the whole window for each.
    """

    def __init__(self, module: Any, model: Model, example: Tokens, vocab_size: int) -> None:
        self._module, self._model, self._example, self._vocab_size = module, model, example, vocab_size
        self._fill = jax.jit(self._fill_window, static_argnames="top_k")

    def sample(self, network: tuple[Tree, Tree], prompt: Sequence[int], settings: SampleSettings) -> list[int]:
        length, tokens = self._example.shape[1], list(prompt)
        n_wanted = len(prompt) + settings.n_tokens
        context = tokens[max(len(tokens) - length + 1, 0) :]
        while len(tokens) < n_wanted:
            window = np.zeros_like(self._example)
            window[0, : len(context)] = context
            end = min(length, len(context) + n_wanted - len(tokens))
            key = derive_key(settings.seed, "sample", len(tokens))
            filled = self._fill(network, window, len(context), end, key, settings.temperature, top_k=settings.top_k)
            tokens += np.asarray(filled)[0, len(context) : end].tolist()
            context = tokens[len(tokens) - length // 2 :]
        return tokens[len(prompt) :]

    def _fill_window(
        self,
        network: tuple[Tree, Tree],
        window: Tokens,
        start: Array,
        end: Array,
        key: KeyData,
        temperature: Array,
        top_k: int | None,
    ) -> Tokens:
        variables, is_stock = {"params": network[0]}, isinstance(self._module, LanguageModel)

        def fill_one(at: Array, carry: tuple[Tokens, Tree]) -> tuple[Tokens, Tree]:
            tokens, memory = carry
            if is_stock:
                logits, memory = self._module.apply(
                    variables, shift_right(tokens)[:, at, None], memory, method="extend"
                )
            else:
                logits = self._model.apply(*network, tokens, jax.random.key(0), False)[0][:, at, None]
            logits = logits[:, 0, : self._vocab_size]
            if top_k and top_k < self._vocab_size:
                logits = jnp.where(logits < jax.lax.top_k(logits, top_k)[0][:, -1:], -jnp.inf, logits)
            noise = jax.random.gumbel(jax.random.fold_in(as_key(key), at), logits.shape)
            drawn = (logits + temperature * noise).argmax(axis=-1).astype(tokens.dtype)
            return tokens.at[:, at].set(jnp.where(at < start, tokens[:, at], drawn)), memory

        memory = self._module.apply(variables, *window.shape, method="start") if is_stock else ()
        return jax.lax.fori_loop(0 if is_stock else start, end, fill_one, (window, memory))[0]
