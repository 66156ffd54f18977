"""Splits one set of examples into a part to train on and a part to evaluate on."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.supervised.data.batch import Indices


@dataclasses.dataclass(frozen=True)
class Part:
    """One side of a split. No seed of a run affects it, so all runs are evaluated on the same examples.

    Attributes:
      fingerprints: Those of the whole set, each time that either side has opened it. They must agree.
    """

    eval_fraction: float
    is_held_out: bool
    fingerprints: set[str] = dataclasses.field(compare=False)

    def numbers(self, n_examples: int, fingerprint: str) -> Indices:
        """Returns its examples of a set with random access, in their own order."""
        self.fingerprints.add(fingerprint)
        if len(self.fingerprints) > 1:
            raise UsageError(
                "The data differs each time that it is made, so eval_fraction could evaluate on training examples. "
                "Seed the function that makes it."
            )
        if not 0 < (n_held_out := round(self.eval_fraction * n_examples)) < n_examples:
            raise self._empty(f"its {n_examples:,} examples")
        order = np.random.RandomState(0).permutation(n_examples)  # NumPy promises to keep this generator's stream.
        return np.sort(order[:n_held_out] if self.is_held_out else order[n_held_out:])

    def of_stream(self, examples: Iterable[Any]) -> Iterator[Any]:
        """It goes by an example's content, since a stream may come in another order each time."""
        return (example for example in examples if self._is_for_evaluation(example) == self.is_held_out)

    def check_stream(self, head: list[Any], can_restart: bool) -> None:
        if not can_restart:
            raise UsageError(
                "eval_fraction needs to read the data twice, and that is an iterator. "
                "Give the function that makes it: my_generator, not my_generator()."
            )
        if len(set(map(self._is_for_evaluation, head))) < 2:
            raise self._empty(f"the stream's first {len(head):,} examples")

    def _is_for_evaluation(self, example: Any) -> bool:
        digest = hashlib.blake2b(b"".join(leaf.tobytes() for leaf in example.leaves), digest_size=4).digest()
        return int.from_bytes(digest) < self.eval_fraction * 2**32

    def _empty(self, among: str) -> UsageError:
        return UsageError(
            f"eval_fraction={self.eval_fraction:g} leaves one side with none of {among}. Move it towards a half, "
            "or give eval_data."
        )
