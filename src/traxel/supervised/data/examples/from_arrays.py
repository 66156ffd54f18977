"""Batches that are cut from whole arrays."""

import math
from collections.abc import Callable

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.supervised.data.batch import Batch, Indices, Origin, checked
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.data.pipeline import Pipeline
from traxel.supervised.data.sources.kinds import Arrays
from traxel.supervised.data.sources.mapped import FileRows

MAX_BYTES_CHECKED_FIRST = 2**28
"""Larger arrays are checked batch by batch, so that a start takes no longer than for small ones."""


class ArrayExamples(Examples):
    def __init__(self, name: str, pipeline: Pipeline, arrays: Arrays) -> None:
        super().__init__(name, pipeline)
        self._arrays, self.n_examples = arrays, len(arrays)
        sizes = [math.inf if isinstance(leaf, FileRows) else leaf.nbytes for leaf in jax.tree.leaves(arrays.columns)]
        self._is_checked = sum(sizes) <= MAX_BYTES_CHECKED_FIRST
        self._fingerprint = arrays.fingerprint()
        self.first = checked(arrays.take(np.arange(1)), Origin(name, [0]), pipeline.id_to_mask)
        if self._is_checked:
            self._arrays = Arrays(self._finish(arrays.columns, range(len(arrays))))
            if not self._arrays.columns.weights.any():
                raise UsageError(f"The weights of {name} are all 0, so nothing would count. Check them and id_to_mask.")

    @property
    def is_quick(self) -> bool:
        return self._is_checked and not self.pipeline.augment

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def hold_to(self, inputs: Tree, check: Callable[[Batch, Origin], None]) -> None:
        super().hold_to(inputs, check)
        if self._is_checked:
            self._arrays = Arrays(self._held(self._arrays.columns, Origin(self.name, range(len(self._arrays)))))

    def _take(self, numbers: Indices) -> Batch:
        batch = self._arrays.take(numbers)
        return batch if self._is_checked else self._finish(batch, numbers)
