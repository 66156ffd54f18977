"""Joins single examples into batches, padding sequences to their bucket's length."""

import bisect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.supervised.data.batch import RAGGED_FIX, Batch, spread
from traxel.supervised.data.pipeline import Pipeline
from traxel.supervised.data.sources.reader import Example


class Collator:
    """Learns the examples' form from the first few, and holds every other to it.

    Attributes:
      is_sequence: Whether each of an example's arrays is padded.
    """

    def __init__(self, name: str, pipeline: Pipeline, head: Sequence[Example]) -> None:
        self._name, self._boundaries, self._are_pairs = name, pipeline.bucket_boundaries, pipeline.teacher_forcing
        self._first, self._structure = head[0].leaves, head[0].structure
        alike = [example.leaves for example in head if example.structure == self._structure]
        self.is_sequence = self._find_sequences(alike) if self._boundaries else [False] * len(self._first)
        self._first_form = self._form(self._first)

    def fit(self, example: Example) -> Example:
        """Gives it its bucket's length."""
        number, leaves, structure, _ = example
        lengths = {
            len(leaf) for leaf, is_sequence in zip(leaves, self.is_sequence, strict=False) if is_sequence and leaf.ndim
        }
        is_uneven = len(lengths) > 1 and not self._are_pairs
        if structure != self._structure or self._form(leaves) != self._first_form or is_uneven:
            fix = (
                "Buckets need all sequences of one example to be equally long: pad the others in preprocess."
                if self._boundaries
                else RAGGED_FIX
            )
            given, first = (
                tuple(_as_batch(tree, [list(leaf.shape) for leaf in each]))
                for tree, each in [(structure, leaves), (self._structure, self._first)]
            )
            raise UsageError(f"Example {number} of {self._name} has shapes {given}, but the first has {first}. {fix}")
        if not lengths:
            return example
        if (length := max(lengths)) > self._boundaries[-1]:
            more = " The default buckets end at the model's max_len; text has a max_length." if self._are_pairs else ""
            raise UsageError(
                f"Example {number} of {self._name} has length {length}, and the last of bucket_boundaries is "
                f"{self._boundaries[-1]}. Add a larger one, or cut the example in preprocess.{more}"
            )
        return Example(number, leaves, structure, self._boundaries[bisect.bisect_left(self._boundaries, length)])

    def join(self, examples: Sequence[Example]) -> Batch:
        length = max(example.padded_length for example in examples)
        columns = zip(zip(*(example.leaves for example in examples), strict=True), self.is_sequence, strict=True)
        stacked = [_pad(column, length) if is_sequence else np.stack(column) for column, is_sequence in columns]
        batch = _as_batch(self._structure, stacked)
        if not self.is_sequence[-2]:
            return batch
        is_real = np.arange(length)[None] < np.array([[len(example.leaves[-2])] for example in examples])
        shape = batch.targets.shape[: max(batch.weights.ndim, 2)]
        return batch._replace(weights=spread(batch.weights, shape, self._name) * spread(is_real, shape, self._name))

    def _form(self, leaves: Sequence[npt.NDArray[Any]]) -> list[Any]:
        return [
            (leaf.ndim, leaf.shape[is_sequence:]) for leaf, is_sequence in zip(leaves, self.is_sequence, strict=True)
        ]

    def _find_sequences(self, examples: Sequence[Sequence[npt.NDArray[Any]]]) -> list[bool]:
        """They are both sides of a pair; or the input whose length varies most, and whatever is always as long."""
        if self._are_pairs:
            return [leaf.ndim > 0 for leaf in self._first]
        lengths = [[len(leaf) if leaf.ndim else None for leaf in column] for column in zip(*examples, strict=True)]
        candidates = [each for each in lengths[:-2] if None not in each]
        if not candidates:
            raise UsageError(
                f"bucket_boundaries is for sequences, and the inputs of {self._name} are none. Leave it out."
            )
        lead = max(candidates, key=lambda each: len(set(each)))
        return [each == lead for each in lengths]


def _as_batch(structure: Any, leaves: Sequence[Any]) -> Batch:
    return Batch(jax.tree.unflatten(structure, leaves[:-2]), *leaves[-2:])


def _pad(sequences: Sequence[npt.NDArray[Any]], length: int) -> npt.NDArray[Any]:
    # NumPy takes an empty list for floats.
    dtype = np.result_type(*({sequence.dtype for sequence in sequences if len(sequence)} or {np.dtype(bool)}))
    padded = np.zeros((len(sequences), length, *sequences[0].shape[1:]), dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
