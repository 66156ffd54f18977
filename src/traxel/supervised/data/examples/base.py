"""A set of examples, as batches for training or as one exact pass."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from traxel.models.model import Tree
from traxel.supervised.data.batch import Batch, Indices, Origin, cast_like, checked
from traxel.supervised.data.described import description_of
from traxel.supervised.data.examples.order import Order
from traxel.supervised.data.holding_out import Part
from traxel.supervised.data.pipeline import Pipeline

Pass = Callable[[], Iterator[tuple[Batch, Indices]]]


class Examples(abc.ABC):
    """Checks every batch that it gives out.

    Attributes:
      n_examples: None for a stream.
      columns: The names of the inputs' columns, if they are a data frame.
      is_random: Whether its examples differ each time they are read.
      first: The first example as a batch of one, padded to the last bucket. Its types are those of every batch.
      part: The side of an `eval_fraction` that it is, if any.
      is_sequence: For each of the inputs' arrays, whether it is padded to the buckets. Empty for whole arrays.
      end_token: The token that ends the targets of an encoder-decoder, if one does.
    """

    n_examples: int | None = None
    columns: list[str] | None = None
    is_random = False
    first: Batch
    part: Part | None = None
    is_sequence: Sequence[bool] = ()
    end_token: int | None = None
    _numbers: Indices | None = None

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self.name, self.pipeline = name, pipeline
        self.description = description_of(pipeline)
        self._checks: list[Callable[[Batch, Origin], None]] = []

    @property
    def is_quick(self) -> bool:
        """Whether making a batch takes less time than handing it over from another thread."""
        return False

    @property
    def example_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.first))

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Tells these examples from others, wherever their files lie. It reads only a part of large data."""

    def narrow_to(self, part: Part) -> None:
        """From now on it gives only that part's examples. They keep their numbers, for messages."""
        self.part = part
        if self.n_examples:
            self._numbers = part.numbers(self.n_examples, self.fingerprint)
            self.n_examples = len(self._numbers)

    def suspecting_batches(self) -> contextlib.AbstractContextManager[None]:
        """Adds to a refusal that the examples look like batches, if they do."""
        return contextlib.nullcontext()

    def from_position(self, seed: int, position: int, batch_size: int, rows: slice) -> Iterator[Batch]:
        """Yields those rows of batch after batch, as if `position` examples had been taken already."""
        order = self._order(None if self.pipeline.shuffle is False else seed)
        return (self._take(order.take(start, batch_size)[rows]) for start in itertools.count(position, batch_size))

    def passes(self, batch_size: int, limit: int | None, is_sample: bool, rows: slice) -> Pass:
        """Returns a function that yields each example once: those rows of full batches, and the numbers of all.

        The rows that fill a batch up have weight 0, and no number. `limit` takes only that many examples: the first, or
        a fixed random choice if `is_sample`.
        """
        one_pass = self._passes(batch_size, limit, is_sample, rows)

        def without_filling(batch: Batch, numbers: Indices) -> tuple[Batch, Indices]:
            if len(numbers) < batch_size:
                batch = batch._replace(weights=np.array(batch.weights))
                batch.weights[max(len(numbers) - (rows.start or 0), 0) :] = 0
            return batch, numbers

        return lambda: itertools.starmap(without_filling, one_pass())

    def _passes(self, batch_size: int, limit: int | None, is_sample: bool, rows: slice) -> Pass:
        return lambda: (
            (self._take(np.resize(numbers, batch_size)[rows]), numbers)
            for numbers in self._numbers_of_pass(limit, is_sample, batch_size)
        )

    @abc.abstractmethod
    def _take(self, numbers: Indices) -> Batch:
        """For a set with random access."""

    def hold_to(self, inputs: Tree, check: Callable[[Batch, Origin], None]) -> None:
        """Makes `inputs` those of `first`, and puts every batch through `check` too."""
        self._checks.append(check)
        self.first = self.first._replace(inputs=inputs)

    def check(self, batch: Batch, origin: Origin) -> None:
        for check in self._checks:
            check(batch, origin)

    def _order(self, seed: int | None) -> Order:
        assert self.n_examples
        return Order(self.n_examples, seed, self._numbers)

    def _finish(self, batch: Batch, numbers: Any) -> Batch:
        origin = Origin(self.name, numbers)
        return self._held(checked(batch, origin, self.pipeline.id_to_mask), origin)

    def _held(self, batch: Batch, origin: Origin) -> Batch:
        inputs = jax.tree.map(lambda x, like: cast_like("inputs", x, like, origin), batch.inputs, self.first.inputs)
        batch = Batch(inputs, cast_like("targets", batch.targets, self.first.targets, origin), batch.weights)
        self.check(batch, origin)
        return batch

    def _numbers_of_pass(self, limit: int | None, is_sample: bool, batch_size: int) -> Iterator[Indices]:
        assert self.n_examples
        order, n = self._order(0 if is_sample else None), min(limit or self.n_examples, self.n_examples)
        return (order.take(start, min(batch_size, n - start)) for start in range(0, n, batch_size))
