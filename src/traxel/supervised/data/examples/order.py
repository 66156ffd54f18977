"""The order in which a random-access set is seen: endless passes, each shuffled anew, addressed by position."""

import functools

import numpy as np

from traxel.seeds import derive_key
from traxel.supervised.data.batch import Indices

_BLOCK = 2**18
_N_ROUNDS = 6


class Order:
    """Takes constant time and memory, however long the set and however far the position. No seed, no shuffling."""

    def __init__(self, n_examples: int, seed: int | None, numbers: Indices | None = None) -> None:
        """With `numbers`, it is an order of those, and not of 0 to `n_examples` - 1."""
        self._n_examples, self._seed, self._numbers = n_examples, seed, numbers
        self._block = functools.lru_cache(maxsize=2)(self._make_block)

    def take(self, position: int, n: int) -> Indices:
        pieces = []
        while n:
            n_passes, offset = divmod(position, self._n_examples)
            pieces.append(self._block(n_passes, offset // _BLOCK)[offset % _BLOCK :][:n])
            position, n = position + len(pieces[-1]), n - len(pieces[-1])
        places = np.concatenate(pieces)
        return places if self._numbers is None else self._numbers[places]

    def _make_block(self, n_passes: int, index: int) -> Indices:
        places = np.arange(index * _BLOCK, min((index + 1) * _BLOCK, self._n_examples))
        if self._seed is None:
            return places
        rng = np.random.default_rng(derive_key(self._seed, "shuffle", n_passes))
        return rng.permutation(places) if self._n_examples <= _BLOCK else _scramble(places, self._n_examples, rng)


def _scramble(places: Indices, n: int, rng: np.random.Generator) -> Indices:
    """A Feistel network permutes a power of four. Applied again to what falls beyond n, it permutes 0..n-1."""
    half = np.uint64(((n - 1).bit_length() + 1) // 2)
    keys, mask = rng.integers(2**64, size=_N_ROUNDS, dtype=np.uint64), np.uint64(2 ** int(half) - 1)
    values, is_beyond = places.astype(np.uint64), np.ones(len(places), bool)
    while is_beyond.any():
        left, right = values[is_beyond] >> half, values[is_beyond] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[is_beyond] = (left << half) | right
        is_beyond = values >= n
    return values.astype(np.int64)
