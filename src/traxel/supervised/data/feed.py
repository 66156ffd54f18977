"""The batches of training: augmented, and made ahead in a thread."""

import collections
import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from traxel.errors import TraxelError, UsageError, summarize
from traxel.seeds import derive_key
from traxel.settings.memory import check_fits_in_memory
from traxel.supervised.data.batch import Batch, Origin
from traxel.supervised.data.examples.base import Examples

_DEFAULT_N_PREFETCHED = 4


class Feed:
    """A batch depends only on the seed and its position, so the thread cannot change a run.

    Attributes:
      position: How many examples have been handed out. Those that are only prefetched do not count.
    """

    def __init__(self, examples: Examples, batch_size: int, seed: int, position: int, rows: slice) -> None:
        """`rows` are this host's, of each batch."""
        self._examples, self._batch_size, self.position = examples, batch_size, position
        self._batches = self._make_batches(seed, position, rows)
        n_ahead = examples.pipeline.n_prefetched_batches
        self._n_ahead = (0 if examples.is_quick else _DEFAULT_N_PREFETCHED) if n_ahead is None else n_ahead
        self._thread = ThreadPoolExecutor(1, "traxel-prefetch")
        self._ahead: collections.deque[Future[Batch]] = collections.deque()

    def take(self) -> Batch:
        while self._n_ahead and len(self._ahead) <= self._n_ahead:
            self._ahead.append(self._thread.submit(next, self._batches))
        batch = self._ahead.popleft().result() if self._n_ahead else next(self._batches)
        self.position += self._batch_size
        return batch

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _make_batches(self, seed: int, start: int, rows: slice) -> Iterator[Batch]:
        batches = self._examples.from_position(seed, start, self._batch_size, rows)
        for position, batch in zip(itertools.count(start, self._batch_size), batches):
            yield augmented(self._examples, batch, seed, position + rows.start)


def check_batches_fit(examples: Examples, batch_size: int, rows: slice) -> None:
    n_bytes, what = (rows.stop - rows.start) * examples.example_bytes, f"batch_size={batch_size:,}"
    check_fits_in_memory(f"A batch of {examples.name}, of {what},", n_bytes, "Lower it.")
    if n_ahead := examples.pipeline.n_prefetched_batches:
        ahead = f"Making n_prefetched_batches={n_ahead:,} of {what}"
        check_fits_in_memory(ahead, (n_ahead + 1) * n_bytes, "Lower one of them.")


def augmented(examples: Examples, batch: Batch, seed: int, position: int) -> Batch:
    if examples.pipeline.augment is None:
        return batch
    rng = np.random.default_rng(derive_key(seed, "augment", position))
    try:
        inputs, targets = examples.pipeline.augment(batch.inputs, batch.targets, rng)
    except TraxelError:
        raise
    except Exception as error:
        raise UsageError(
            f"augment must map (inputs, targets, rng) to (inputs, targets), but fails ({summarize(error)})."
        ) from error
    old, new = (
        jax.tree.map(lambda x: f"{np.asarray(x).dtype.kind}{list(np.shape(x))}", tree)
        for tree in (batch.inputs, inputs)
    )
    if old != new:
        raise UsageError(
            f"augment turns inputs of kind and shape {old} into {new}, but evaluation and the loaded model take "
            "them as they were. Keep both, and convert or resize in preprocess."
        )
    # Copies, since augment may refill its arrays while this batch is still waiting for its turn.
    inputs = jax.tree.map(lambda leaf, like: np.asarray(leaf).astype(like.dtype), inputs, batch.inputs)
    batch = Batch(inputs, np.asarray(targets).copy(), batch.weights)
    examples.check(batch, Origin(f"an augmented batch of {examples.name}", range(len(batch.weights))))
    return batch
