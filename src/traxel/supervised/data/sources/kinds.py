"""The three kinds of source: arrays, random-access datasets and streams."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from traxel.errors import TraxelError, UsageError, summarize
from traxel.supervised.data.batch import Batch, Indices
from traxel.supervised.data.described import Description
from traxel.supervised.data.sources.fingerprints import MAX_EXAMPLE_BYTES, fingerprint
from traxel.supervised.data.sources.reader import Example, Reader
from traxel.supervised.data.sources.rows import Rows, by_position

N_PEEKED = 32
"""How many of the first examples are read to learn the shapes."""

# How many examples a fingerprint reads. A lookup may fetch or decode a file, which one in a list does not.
_MOST_OF_A_LIST = 2**16
_MOST_OF_A_DATASET = 2**12
_N_SAMPLED = 2**7
_MOST_OF_A_STREAM = 2**10


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Every example at once, in memory or mapped from a file."""

    columns: Batch

    def __len__(self) -> int:
        return len(self.columns.targets)

    def take(self, indices: Indices) -> Batch:
        return jax.tree.map(lambda leaf: leaf[indices], self.columns)

    def fingerprint(self) -> str:
        return fingerprint(jax.tree.leaves(self.columns))


class Indexed:
    """Anything with a length and a lookup by number.

    Attributes:
      head: The first examples.
      is_random: Whether they differ each time they are read.
    """

    def __init__(self, reader: Reader, dataset: Any) -> None:
        self.reader, self._dataset, self._by_position = reader, dataset, by_position(dataset)
        numbers = np.arange(min(N_PEEKED, len(dataset)))
        self._fetch_many: Callable[[list[int]], Iterable[Any]] | None = None
        self.head = list(self.take(numbers))
        self.is_random = not _are_equal(self.head, self.take(numbers))
        # Hugging Face's and PyTorch's way to fetch many at once. It goes wrong where lookups refill one array.
        self._fetch_many = getattr(dataset, "__getitems__", None)
        if self._fetch_many and not self.is_random and not _are_equal(self.head, self.take(numbers)):
            self._fetch_many = None

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, indices: Indices) -> Iterator[Example]:
        numbers = indices.tolist()
        items: Iterable[Any] = map(self._look_up, numbers)
        if self._fetch_many:
            with contextlib.suppress(Exception):  # Single lookups then find the culprit.
                items = list(self._fetch_many(numbers))
        return itertools.starmap(self.reader.read, zip(numbers, items, strict=True))

    def fingerprint(self) -> str:
        if self.is_random:
            return fingerprint([np.array(len(self))])
        n, is_list = len(self), type(self._dataset) in (list, tuple) and not self.reader.pipeline.preprocess
        is_small = n <= _MOST_OF_A_DATASET and n * self.head[0].nbytes <= MAX_EXAMPLE_BYTES
        n_read = min(n, _MOST_OF_A_LIST if is_list else n if is_small else _N_SAMPLED)
        numbers = np.array([index * (n - 1) // max(n_read - 1, 1) for index in range(n_read)])
        examples = (example for at in range(0, n_read, N_PEEKED) for example in self.take(numbers[at : at + N_PEEKED]))
        columns = self._dataset.arrays if isinstance(self._dataset, Rows | Description) else []
        return fingerprint(itertools.chain([np.array(n)], columns, _leaves_of(examples)))

    def _look_up(self, number: int) -> Any:
        try:
            return self._by_position[number]
        except TraxelError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot read example {number} of {self.reader.name} ({summarize(error)}).") from error


class Stream:
    """Examples in the order in which they come.

    Attributes:
      head: The first examples.
      can_restart: False for an iterator that was handed over already started, and so can be read only once.
    """

    def __init__(
        self, reader: Reader, start: Callable[[], Iterable[Any]] | Iterator[Any], is_endless: bool = False
    ) -> None:
        self.reader, self._name, self._start, self.is_endless = reader, reader.name, start, is_endless
        self.can_restart = not isinstance(start, Iterator)
        items, n_bytes = self._items(), 0
        self.head: list[Example] = []
        for number, item in enumerate(itertools.islice(items, _MOST_OF_A_STREAM)):
            self.head.append(reader.read(number, item))
            if (n_bytes := n_bytes + self.head[-1].nbytes) > MAX_EXAMPLE_BYTES and len(self.head) >= N_PEEKED:
                break
        self._read_ahead = [] if self.can_restart else list(self.head)
        self._rest: Iterator[Any] | None = None if self.can_restart else items

    def one_pass(self, n_skipped: int = 0) -> Generator[Example, None, int]:
        """Skipped examples are not preprocessed. Returns how many there were in all."""
        items = self._items() if self.can_restart else self._rest
        if items is None:
            raise UsageError(
                f"An iterator cannot start again, and that of {self._name} is used up. "
                "Give the function that makes it: my_generator, not my_generator()."
            )
        self._rest, number = None, len(self._read_ahead)
        yield from self._read_ahead[n_skipped:]
        for item in items:
            if number >= n_skipped:
                yield self.reader.read(number, item)
            number += 1
        return number

    def endless(self, n_skipped: int) -> Iterator[Example]:
        while n_examples := (yield from self.one_pass(n_skipped)):
            n_skipped = max(n_skipped - n_examples, 0)
        raise UsageError(f"The stream of {self._name} is empty when it starts again. Make a new one each time.")

    def ends_within(self, n_examples: int) -> bool:
        """Of an iterator, what this reads is kept for the pass."""
        if self._rest is None:
            return not self.is_endless and not any(True for _ in itertools.islice(self._items(), n_examples, None))
        n_left = n_examples - len(self._read_ahead)
        ahead: Iterable[Any] = itertools.islice(self._rest, max(n_left + 1, 0))
        # The rows of a copied batch can wait, which finds an endless iterator several times sooner.
        if self.reader.pipeline.is_batched and len(ahead := list(ahead)) > n_left:
            return False
        self._read_ahead += itertools.starmap(self.reader.read, enumerate(ahead, len(self._read_ahead)))
        return len(self._read_ahead) <= n_examples

    def fingerprint(self) -> str:
        return fingerprint(_leaves_of(self.head))

    def _items(self) -> Iterator[Any]:
        number = 0
        try:
            for item in self._start if isinstance(self._start, Iterator) else self._start():
                for example in self._rows_of(item) if self.reader.is_batch(item) else [item]:
                    yield example
                    number += 1
        except TraxelError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot read example {number} of {self._name} ({summarize(error)}).") from error

    def _rows_of(self, batch: Any) -> Rows:
        return Rows(f"a batch of {self._name}", batch if self.can_restart else copy.deepcopy(batch))


Source = Arrays | Indexed | Stream


def _are_equal(first: Sequence[Example], second: Iterable[Example]) -> bool:
    return all(all(map(np.array_equal, a.leaves, b.leaves)) for a, b in zip(first, second, strict=True))


def _leaves_of(examples: Iterable[Example]) -> Iterator[Any]:
    return (leaf for example in examples for leaf in example.leaves)
