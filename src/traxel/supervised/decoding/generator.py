"""Decodes any number of prompts of any lengths, in batches of few shapes."""

import bisect
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.models import Transformer
from traxel.seeds import derive_key
from traxel.supervised.data.pairs import buckets_up_to
from traxel.supervised.decoding.decoder import Decoder, Network
from traxel.supervised.decoding.search import NO_END_TOKEN, Sequences
from traxel.supervised.decoding.settings import SampleSettings
from traxel.supervised.sizes import check_call_fits
from traxel.trainer.distributed.devices import Devices

logger = logging.getLogger(__name__)

_DEFAULT_N_TOKENS = 200

Prompts = Sequence[Sequence[int]]


class Generator:
    """Takes settings whose `end_token` is a number or None. `dtype` is that of the model's tokens."""

    def __init__(self, decoder: Decoder, dtype: np.dtype[Any]) -> None:
        self._decoder, self._dtype = decoder, dtype
        self._sample = jax.jit(decoder.sample, static_argnums=6)
        self._beam_search = jax.jit(decoder.beam_search, static_argnums=5)

    def complete(self, network: Network, prompts: Prompts, settings: SampleSettings) -> list[list[int]]:
        """Works in a window as long as the sequences of training. When that is full, its later half starts the next."""
        length, temperature = (
            self._decoder.trained_length,
            1.0 if settings.temperature is None else settings.temperature,
        )
        n_tokens = _DEFAULT_N_TOKENS if settings.n_tokens is None else settings.n_tokens
        outputs: list[list[int]] = [[] for _ in prompts]
        waiting, n_kept = list(range(len(prompts))) if n_tokens else [], length - 1
        while waiting:
            unfinished = []
            for numbers in _batches(waiting, settings.batch_size):
                texts = [[*prompts[number], *outputs[number]] for number in numbers]
                contexts = [text[max(len(text) - n_kept, 0) :] for text in texts]
                start = np.array([*map(len, contexts)], np.int32)
                limit = np.minimum(start + [min(n_tokens - len(outputs[n]), length) for n in numbers], length)
                keys = [derive_key(settings.seed, "sample", number, len(outputs[number])) for number in numbers]
                given = Sequences(self._padded(contexts, length), start, limit.astype(np.int32))  # type: ignore[arg-type]
                found = dict(zip(numbers, self._search(network, None, given, keys, temperature, settings), strict=True))
                for number, (tokens, has_ended) in found.items():
                    outputs[number] += tokens
                    unfinished += [] if has_ended or len(outputs[number]) == n_tokens else [number]
            waiting, n_kept = unfinished, length // 2
        return outputs

    def translate(self, network: Network, sources: Prompts, settings: SampleSettings) -> list[list[int]]:
        if settings.temperature is None and not settings.top_k and settings.seed:
            raise UsageError("seed would be ignored, since an encoder-decoder is greedy by default. Set temperature.")
        if settings.end_token is None and settings.n_tokens is None:
            raise UsageError("The training targets did not all end with one token. Give end_token, or n_tokens.")
        temperature = float(bool(settings.top_k)) if settings.temperature is None else settings.temperature
        module = self._decoder.module
        lengths = buckets_up_to(module.max_len) if isinstance(module, Transformer) else self._decoder.buckets
        for number, source in enumerate(sources):
            if len(source) > lengths[-1]:
                raise UsageError(
                    f"Prompt {number} has {len(source):,} tokens, and the model takes {lengths[-1]:,}. Split it."
                )
        if (settings.n_tokens or 0) > lengths[-1]:
            raise UsageError(f"n_tokens is {settings.n_tokens:,}, and the model takes {lengths[-1]:,}. Lower it.")

        def bucket(length: int) -> int:
            return lengths[bisect.bisect_left(lengths, length)]

        sizes = np.array([*map(len, sources)], np.int32)
        limits = self._decoder.default_limit(sizes) if settings.n_tokens is None else 0 * sizes + settings.n_tokens
        outputs: list[list[int]] = [[] for _ in sources]
        unended = set()
        # A model of the user's own may not mask its padding, so each source gets its own bucket's.
        shapes = [(bucket(size), bucket(max(size, limit))) for size, limit in zip(sizes, limits, strict=True)]
        for shape in sorted(set(shapes)):
            for numbers in _batches([n for n, own in enumerate(shapes) if own == shape], settings.batch_size):
                padded = self._padded([sources[number] for number in numbers], shape[0])
                given = Sequences(self._padded([()] * len(numbers), shape[1]), 0 * limits[numbers], limits[numbers])  # type: ignore[arg-type]
                keys = [derive_key(settings.seed, "sample", number, 0) for number in numbers]
                found = self._search(network, padded, given, keys, temperature, settings)
                for number, (tokens, has_ended) in zip(numbers, found, strict=True):
                    outputs[number] = tokens
                    unended |= set() if has_ended else {number}
        if unended and settings.n_tokens is None:
            logger.warning(
                "%d outputs were cut before they ended, as that of prompt %d after %d tokens. n_tokens allows more.",
                *(len(unended), min(unended), limits[min(unended)]),
            )
        return outputs

    def _search(
        self, network: Network, source: Any, prompts: Sequences, keys: Any, temperature: float, settings: SampleSettings
    ) -> list[tuple[list[int], bool]]:
        """Returns each row's new tokens, and whether the end token followed them."""
        common = network, source, prompts, np.int32(NO_END_TOKEN if settings.end_token is None else settings.end_token)
        search: Any = self._beam_search if settings.n_beams else self._sample
        own: tuple[Any, ...] = np.float32(settings.length_penalty), settings.n_beams
        own = own if settings.n_beams else (np.array(keys), np.float32(temperature), settings.top_k)
        what = f"Decoding {len(keys):,} prompts" + (f" with n_beams={settings.n_beams:,}" if settings.n_beams else "")
        check_call_fits(what, search.trace(*common, *own), Devices(1), "Lower batch_size or n_beams.")
        rows = zip(*jax.device_get(search(*common, *own)), prompts.end, strict=True)
        return [(tokens[start:end].tolist(), end < limit) for tokens, start, end, limit in rows]

    def _padded(self, sequences: Prompts, length: int) -> npt.NDArray[Any]:
        return np.array([[*tokens, *[0] * (length - len(tokens))] for tokens in sequences], self._dtype)


def _batches(numbers: list[int], batch_size: int) -> Iterator[list[int]]:
    """A short one is filled up to a power of two with repeats, since each size compiles."""
    for at in range(0, len(numbers), batch_size):
        some = numbers[at : at + batch_size]
        yield np.resize(some, min(1 << (len(some) - 1).bit_length(), batch_size)).tolist()
