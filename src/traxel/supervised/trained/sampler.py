"""Turns a user's prompts into tokens, and what is generated back into their form."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.models import Transformer
from traxel.settings import checks
from traxel.supervised.data.text.codecs import Codec
from traxel.supervised.decoding.decoder import Decoder, Network
from traxel.supervised.decoding.generator import Generator
from traxel.supervised.decoding.settings import SampleSettings


class Sampler:
    """`pairs` has the end token of an encoder-decoder."""

    def __init__(
        self, decoder: Decoder, dtype: np.dtype[Any], codec: Codec | None, pairs: Mapping[str, Any] | None
    ) -> None:
        self._generator, self._codec, self._pairs = Generator(decoder, dtype), codec, pairs
        self._n_outputs = decoder.vocab_size
        # The source vocabulary of a model of the user's own is unknown.
        self._n_inputs = decoder.vocab_size if codec or not pairs else None
        if isinstance(decoder.module, Transformer):
            self._n_inputs = decoder.module.input_vocab_size

    def sample(self, network: Network, prompt: Any, settings: SampleSettings) -> Any:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        is_batch = isinstance(prompt, list | tuple) and any(
            isinstance(x, str | list | tuple) or np.ndim(x) for x in prompt
        )
        prompts = list(prompt) if is_batch else [prompt]
        tokens = list(map(self._encode, prompts))
        settings = dataclasses.replace(settings, end_token=self._end_token(settings.end_token))
        if self._pairs:
            outputs = self._generator.translate(network, tokens, settings)
            # A blank line stays blank: the model was never trained on one.
            outputs = [[] if isinstance(x, str) and not x.strip() else y for x, y in zip(prompts, outputs, strict=True)]
        else:
            outputs = self._generator.complete(network, tokens, settings)
        results = [
            self._decode([] if self._pairs else before, output) if isinstance(given, str) and self._codec else output
            for given, before, output in zip(prompts, tokens, outputs, strict=True)
        ]
        return results if is_batch else results[0]

    def _encode(self, prompt: Any) -> Sequence[int]:
        if isinstance(prompt, str) and self._codec:
            text = prompt.replace("\r\n", "\n")
            return (self._codec.encode_sequence(text.strip()) if self._pairs else self._codec.encode(text)).tolist()
        if isinstance(prompt, str) and prompt:
            raise UsageError("This model was trained on bare tokens, not on text. Give the prompt as a list of them.")
        listed = () if isinstance(prompt, str) else prompt.tolist() if hasattr(prompt, "tolist") else prompt
        tokens = checks.tuple_of(checks.check_natural)("the prompt's tokens", listed)
        _check_known("The prompt has token", max(tokens, default=0), self._n_inputs)
        if self._pairs and not any(tokens):
            raise UsageError("An encoder-decoder needs a source, and a prompt is empty. Give it some tokens.")
        return np.trim_zeros(tokens, "b") if self._pairs else tokens

    def _decode(self, before: Sequence[int], output: list[int]) -> str:
        """They are decoded together, since a tokenizer may drop the space at the start of a text."""
        assert self._codec
        return self._codec.decode([*before, *output])[len(self._codec.decode(before)) :]

    def _end_token(self, given: int | str | None) -> int | None:
        if given is None:
            return self._pairs["end_token"] if self._pairs else None
        if isinstance(given, str):
            if not self._codec:
                raise UsageError("This model was trained on bare tokens, not on text. Give end_token as a number.")
            if len(tokens := self._codec.encode(given).tolist()) != 1:
                raise UsageError(f"end_token must be one token, but {given!r} makes {len(tokens)}. Choose another.")
            given = int(tokens[0])
        _check_known("end_token is", given, self._n_outputs)
        return given


def _check_known(what: str, token: int, vocab_size: int | None) -> None:
    if vocab_size and token >= vocab_size:
        raise UsageError(f"{what} {token}, but the model knows only those below {vocab_size}.")
