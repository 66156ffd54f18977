"""Batches that are joined from single examples, of a random-access dataset or of a stream."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.contract import Tree
from traxel.seeds import derive_key
from traxel.supervised.data.batch import Batch, Indices, Origin, checked
from traxel.supervised.data.collation import Collator, Example
from traxel.supervised.data.examples import Examples, Pass
from traxel.supervised.data.order import Order
from traxel.supervised.data.pipeline import Pipeline
from traxel.supervised.data.sources import N_PEEKED, Indexed, Stream

logger = logging.getLogger(__name__)

MAX_STREAM_PASS = 1_000_000


class SingleExamples(Examples):
    def __init__(self, name: str, pipeline: Pipeline, source: Indexed | Stream) -> None:
        super().__init__(name, pipeline)
        self._source = source
        self.n_examples = None if isinstance(source, Stream) else len(source)
        items = source.head if isinstance(source, Stream) else source.take(np.arange(min(N_PEEKED, len(source))))
        self._collator = Collator(name, pipeline, items)
        longest = max(pipeline.bucket_boundaries, default=0)
        head = [example._replace(padded_length=longest) for example in self._parse(enumerate(items))]
        if isinstance(source, Indexed) and not _are_equal(
            head, self._parse(enumerate(source.take(np.arange(len(head)))))
        ):
            logger.warning(
                "The examples of %s differ each time they are read, so a resume will be inexact. "
                "Move what is random into a Pipeline's augment.",
                name,
            )
        self._head = checked(self._collator.join(head), Origin(name, range(len(head))), pipeline.id_to_mask)
        self.first = jax.tree.map(lambda leaf: leaf[:1], self._head)

    def hold_to(self, inputs: Tree, check: Callable[[Batch, Origin], None]) -> None:
        super().hold_to(inputs, check)
        self._held(self._head, Origin(self.name, range(len(self._head.targets))))

    def from_position(self, seed: int, position: int, batch_size: int, rows: slice) -> Iterator[Batch]:
        """With buckets or a stream, every host reads all examples to know which are its own."""
        pipeline, is_stream = self.pipeline, isinstance(self._source, Stream)
        if not is_stream and not pipeline.bucket_boundaries:
            return super().from_position(seed, position, batch_size, rows)
        pool_size = pipeline.pool_size if is_stream and pipeline.shuffle else 1
        if pipeline.bucket_boundaries:
            pool_size = pipeline.pool_size + -pipeline.pool_size % batch_size
            position -= position % batch_size  # Only if the batch size was changed on a resume.
        start = position - position % pool_size
        examples = self._parse(self._items_from(seed, start, batch_size))
        if pool_size > 1:
            pools = enumerate(_groups(examples, pool_size), start // pool_size)
            examples = itertools.chain.from_iterable(self._mix(pool, seed, n, batch_size) for n, pool in pools)
        return (
            self._join(group, rows) for group in _groups(itertools.islice(examples, position - start, None), batch_size)
        )

    def passes(self, batch_size: int, limit: int | None, is_sample: bool, rows: slice) -> Pass:
        source = self._source
        if isinstance(source, Indexed):
            if not self.pipeline.bucket_boundaries:
                return super().passes(batch_size, limit, is_sample, rows)
            return lambda: self._by_bucket(
                self._look_up(source, self._numbers_of_pass(limit, is_sample, batch_size)), batch_size, rows
            )
        if is_sample and not source.can_restart:
            raise UsageError(
                "train_sample_size needs to read the training data twice, and that is an iterator. "
                "Give the function that makes it: my_generator, not my_generator()."
            )
        kept = None if source.can_restart else list(self._bounded(source, limit))
        if kept is None and not limit:
            collections.deque(self._bounded(source, limit), maxlen=0)  # Finds an endless one before training.
        return lambda: self._by_bucket(kept or self._bounded(source, limit), batch_size, rows)

    def _bounded(self, stream: Stream, limit: int | None) -> Iterator[tuple[int, Any]]:
        for number, item in enumerate(itertools.islice(stream.one_pass(), limit)):
            if not limit and (stream.is_endless or number == MAX_STREAM_PASS):
                raise UsageError(
                    f"A pass over {self.name} does not end within {MAX_STREAM_PASS:,} examples, the limit for a "
                    "stream. Set n_eval_batches, or let the stream end."
                )
            yield number, item

    def _items_from(self, seed: int, start: int, chunk_size: int) -> Iterator[tuple[int, Any]]:
        source = self._source
        if isinstance(source, Indexed):
            order = Order(len(source), None if self.pipeline.shuffle is False else seed)
            return self._look_up(source, (order.take(at, chunk_size) for at in itertools.count(start, chunk_size)))
        if start:
            logger.info("Skipping %s examples of %s: a stream cannot jump to its place.", f"{start:,}", self.name)
        return itertools.islice(self._endless(source), start, None)

    def _endless(self, stream: Stream) -> Iterator[tuple[int, Any]]:
        while True:
            number = -1
            for number, item in enumerate(stream.one_pass()):
                yield number, item
            if number < 0:
                raise UsageError(f"The stream of {self.name} is empty when it starts again. Make a new one each time.")

    def _look_up(self, source: Indexed, chunks: Iterable[Indices]) -> Iterator[tuple[int, Any]]:
        for numbers in chunks:
            yield from zip(numbers.tolist(), source.take(numbers), strict=True)

    def _parse(self, items: Iterable[tuple[int, Any]]) -> Iterator[Example]:
        return itertools.starmap(self._collator.parse, items)

    def _mix(self, pool: list[Example], seed: int, n_pools: int, batch_size: int) -> list[Example]:
        rng = np.random.default_rng(derive_key(seed, "pool", n_pools))
        if self.pipeline.shuffle:
            pool = [pool[index] for index in rng.permutation(len(pool))]
        if not self.pipeline.bucket_boundaries:
            return pool
        batches = list(_groups(iter(sorted(pool, key=lambda example: example.padded_length)), batch_size))
        order = range(len(batches)) if self.pipeline.shuffle is False else rng.permutation(len(batches))
        return [example for index in order for example in batches[index]]

    def _by_bucket(self, items: Iterable[tuple[int, Any]], batch_size: int, rows: slice) -> Iterator[tuple[Batch, int]]:
        """Each example gets its own bucket's padding, so that its result does not depend on its neighbours."""
        waiting = collections.defaultdict(list)
        for example in self._parse(items):
            waiting[example.padded_length].append(example)
            if len(waiting[example.padded_length]) == batch_size:
                yield self._join(waiting.pop(example.padded_length), rows), batch_size
        for rest in waiting.values():
            yield self._join(rest + rest[:1] * (batch_size - len(rest)), rows), len(rest)

    def _take(self, numbers: Indices) -> Batch:
        assert isinstance(self._source, Indexed)
        return self._join(list(self._parse(self._look_up(self._source, [numbers]))), slice(None))

    def _join(self, examples: list[Example], rows: slice) -> Batch:
        length = max(example.padded_length for example in examples)
        own = [example._replace(padded_length=length) for example in examples[rows]]
        return self._finish(self._collator.join(own), [example.number for example in own])


def _are_equal(first: Iterable[Example], second: Iterable[Example]) -> bool:
    return all(all(map(np.array_equal, a.leaves, b.leaves)) for a, b in zip(first, second, strict=True))


def _groups(examples: Iterator[Example], size: int) -> Iterator[list[Example]]:
    return iter(lambda: list(itertools.islice(examples, size)), [])
