"""Batches that are joined from single examples, of a random-access dataset or of a stream."""

import collections
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.seeds import derive_key
from traxel.settings.memory import check_fits_in_memory, host_memory
from traxel.supervised.data.batch import Batch, Indices, Origin, checked
from traxel.supervised.data.examples.base import Examples, Pass
from traxel.supervised.data.examples.collation import Collator
from traxel.supervised.data.holding_out import Part
from traxel.supervised.data.pairs import common_end_token
from traxel.supervised.data.pipeline import Pipeline
from traxel.supervised.data.sources.kinds import N_PEEKED, Indexed, Stream
from traxel.supervised.data.sources.reader import Example

logger = logging.getLogger(__name__)

MAX_STREAM_PASS = 1_000_000
_N_SAMPLED = 1024
_BYTES_BESIDE_AN_EXAMPLE = 512  # Python's objects round its arrays.


class SingleExamples(Examples):
    def __init__(self, name: str, pipeline: Pipeline, source: Indexed | Stream, has_default_buckets: bool) -> None:
        """Default buckets reach as far as the model does, so a sample of the examples tells the length of `first`."""
        super().__init__(name, pipeline)
        self._source = source
        self.n_examples = None if isinstance(source, Stream) else len(source)
        self.is_random = isinstance(source, Indexed) and source.is_random
        self._collator = Collator(name, pipeline, source.head[:N_PEEKED])
        self.is_sequence = self._collator.is_sequence[:-2]
        if pipeline.teacher_forcing:
            self.end_token = common_end_token(example.leaves[-2] for example in source.head)
        longest = max(pipeline.bucket_boundaries, default=0)
        with self.suspecting_batches():
            if has_default_buckets:
                longest = max(example.padded_length for example in self._fit(self._sample()))
            head = [example._replace(padded_length=longest) for example in self._fit(source.head[:N_PEEKED])]
        check_fits_in_memory(
            f"Padding {len(head)} examples to the last of bucket_boundaries, {longest:,},",
            len(head) * longest * sum(leaf.itemsize for leaf in head[0].leaves),
            "Lower it.",
        )
        self._head = checked(self._collator.join(head), Origin(name, range(len(head))), pipeline.id_to_mask)
        self.first = jax.tree.map(lambda leaf: leaf[:1], self._head)
        if pipeline.pool_size > Pipeline.pool_size:
            n_bytes = pipeline.pool_size * (head[0].nbytes + _BYTES_BESIDE_AN_EXAMPLE)
            check_fits_in_memory(f"A pool of pool_size={pipeline.pool_size:,}", n_bytes, "Lower it.")

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def suspecting_batches(self) -> contextlib.AbstractContextManager[None]:
        return self._source.reader.suspecting_batches(self._source.head[0])

    def narrow_to(self, part: Part) -> None:
        if isinstance(self._source, Stream):
            part.check_stream(self._source.head, self._source.can_restart)
        super().narrow_to(part)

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
        examples = self._fit(self._read_from(seed, start, batch_size))
        if pool_size > 1:
            pools = enumerate(_groups(examples, pool_size), start // pool_size)
            examples = itertools.chain.from_iterable(self._mix(pool, seed, n, batch_size) for n, pool in pools)
        return (
            self._join(group, rows) for group in _groups(itertools.islice(examples, position - start, None), batch_size)
        )

    def _passes(self, batch_size: int, limit: int | None, is_sample: bool, rows: slice) -> Pass:
        source = self._source
        if isinstance(source, Indexed):
            if not self.pipeline.bucket_boundaries:
                return super()._passes(batch_size, limit, is_sample, rows)
            return lambda: self._by_bucket(
                _look_up(source, self._numbers_of_pass(limit, is_sample, batch_size)), batch_size, rows
            )
        if is_sample and not source.can_restart:
            raise UsageError(
                "train_sample_size needs to read the training data twice, and that is an iterator. "
                "Give the function that makes it: my_generator, not my_generator()."
            )
        if not limit:
            # An iterator's examples are kept, since it gives them only once.
            n_fitting = host_memory() // 2 // (source.head[0].nbytes + _BYTES_BESIDE_AN_EXAMPLE)
            most = MAX_STREAM_PASS if source.can_restart else min(MAX_STREAM_PASS, n_fitting)
            if not source.ends_within(most):
                raise self._too_long(most)
        kept = None if source.can_restart else list(self._bounded(source, limit))
        return lambda: self._by_bucket(kept or self._bounded(source, limit), batch_size, rows)

    def _sample(self) -> Iterable[Example]:
        """Data is often sorted by length, so it is spread over all of it where that can be done."""
        if isinstance(self._source, Stream):
            return self._source.head
        spread = np.linspace(0, len(self._source) - 1, _N_SAMPLED).astype(int)
        return self._source.take(np.unique([*spread, self.description.longest_example()]))

    def _bounded(self, stream: Stream, limit: int | None) -> Iterator[Example]:
        for example in itertools.islice(
            self.part.of_stream(stream.one_pass()) if self.part else stream.one_pass(), limit
        ):
            if not limit and example.number == MAX_STREAM_PASS:
                raise self._too_long(MAX_STREAM_PASS)
            yield example

    def _too_long(self, most: int) -> UsageError:
        return UsageError(
            f"A pass over {self.name} does not end within {most:,} examples, the limit for this stream. "
            "Set n_eval_batches, or let the stream end."
        )

    def _read_from(self, seed: int, start: int, chunk_size: int) -> Iterator[Example]:
        source = self._source
        if isinstance(source, Indexed):
            order = self._order(None if self.pipeline.shuffle is False else seed)
            return _look_up(source, (order.take(at, chunk_size) for at in itertools.count(start, chunk_size)))
        if start:
            logger.info("Skipping %s examples of %s: a stream cannot jump to its place.", f"{start:,}", self.name)
        return (
            itertools.islice(self.part.of_stream(source.endless(0)), start, None)
            if self.part
            else source.endless(start)
        )

    def _fit(self, examples: Iterable[Example]) -> Iterator[Example]:
        return map(self._collator.fit, examples)

    def _mix(self, pool: list[Example], seed: int, n_pools: int, batch_size: int) -> list[Example]:
        rng = np.random.default_rng(derive_key(seed, "pool", n_pools))
        if self.pipeline.shuffle:
            pool = [pool[index] for index in rng.permutation(len(pool))]
        if not self.pipeline.bucket_boundaries:
            return pool
        batches = list(_groups(iter(sorted(pool, key=lambda example: example.padded_length)), batch_size))
        order = range(len(batches)) if self.pipeline.shuffle is False else rng.permutation(len(batches))
        return [example for index in order for example in batches[index]]

    def _by_bucket(self, examples: Iterable[Example], batch_size: int, rows: slice) -> Iterator[tuple[Batch, Indices]]:
        """Each example gets its own bucket's padding, so that its result does not depend on its neighbours."""

        def filled(some: list[Example]) -> tuple[Batch, Indices]:
            numbers = np.array([example.number for example in some])
            return self._join(some + some[:1] * (batch_size - len(some)), rows), numbers

        waiting = collections.defaultdict(list)
        for example in self._fit(examples):
            waiting[example.padded_length].append(example)
            if len(waiting[example.padded_length]) == batch_size:
                yield filled(waiting.pop(example.padded_length))
        yield from map(filled, waiting.values())

    def _take(self, numbers: Indices) -> Batch:
        assert isinstance(self._source, Indexed)
        return self._join(list(self._fit(self._source.take(numbers))), slice(None))

    def _join(self, examples: list[Example], rows: slice) -> Batch:
        length = max(example.padded_length for example in examples)
        own = [example._replace(padded_length=length) for example in examples[rows]]
        return self._finish(self._collator.join(own), [example.number for example in own])


def _look_up(source: Indexed, chunks: Iterable[Indices]) -> Iterator[Example]:
    return itertools.chain.from_iterable(map(source.take, chunks))


def _groups(examples: Iterator[Example], size: int) -> Iterator[list[Example]]:
    return iter(lambda: list(itertools.islice(examples, size)), [])
