"""Joins single examples into batches, padding sequences to their bucket's length."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import TraxelError, UsageError, summarize
from traxel.supervised.data.batch import RAGGED_FIX, Batch, is_list, spread, to_numbers
from traxel.supervised.data.pipeline import Pipeline
from traxel.supervised.data.sources import fields_of


class Example(NamedTuple):
    """`leaves` are the inputs' arrays, the target and the weight. `padded_length` is 0 without buckets."""

    number: int
    leaves: list[npt.NDArray[Any]]
    padded_length: int = 0


class Collator:
    """Learns the examples' form from the first few, and holds every other to it."""

    def __init__(self, name: str, pipeline: Pipeline, first_items: Sequence[Any]) -> None:
        self._name, self._pipeline, self._boundaries = name, pipeline, pipeline.bucket_boundaries
        flattened = [self._flatten(number, item) for number, item in enumerate(first_items)]
        self._first, self._structure = flattened[0]
        alike = [leaves for leaves, structure in flattened if structure == self._structure]
        self._is_sequence = self._find_sequences(alike) if self._boundaries else [False] * len(self._first)

    def parse(self, number: int, item: Any) -> Example:
        leaves, structure = self._flatten(number, item)
        lengths = {
            len(leaf) for leaf, is_sequence in zip(leaves, self._is_sequence, strict=False) if is_sequence and leaf.ndim
        }
        if structure != self._structure or self._form(leaves) != self._form(self._first) or len(lengths) > 1:
            fix = (
                "Buckets need all sequences of one example to be equally long: pad the others in preprocess."
                if self._boundaries
                else RAGGED_FIX
            )
            given, first = (
                tuple(jax.tree.unflatten(tree, [list(leaf.shape) for leaf in each]))
                for tree, each in [(structure, leaves), (self._structure, self._first)]
            )
            raise UsageError(f"Example {number} of {self._name} has shapes {given}, but the first has {first}. {fix}")
        if not lengths:
            return Example(number, leaves)
        if (length := lengths.pop()) > self._boundaries[-1]:
            raise UsageError(
                f"Example {number} of {self._name} has length {length}, and the last of bucket_boundaries is "
                f"{self._boundaries[-1]}. Add a larger one, or cut the example in preprocess."
            )
        return Example(number, leaves, self._boundaries[bisect.bisect_left(self._boundaries, length)])

    def join(self, examples: Sequence[Example]) -> Batch:
        length = max(example.padded_length for example in examples)
        columns = zip(zip(*(example.leaves for example in examples), strict=True), self._is_sequence, strict=True)
        stacked = [_pad(column, length) if is_sequence else np.stack(column) for column, is_sequence in columns]
        batch: Batch = jax.tree.unflatten(self._structure, stacked)
        if not self._is_sequence[-2]:
            return batch
        is_real = np.arange(length)[None] < np.array([[len(example.leaves[-2])] for example in examples])
        shape = batch.targets.shape[: max(batch.weights.ndim, 2)]
        return batch._replace(weights=spread(batch.weights, shape, self._name) * spread(is_real, shape, self._name))

    def _flatten(self, number: int, item: Any) -> tuple[list[npt.NDArray[Any]], Any]:
        what = f"example {number} of {self._name}"
        try:
            example = self._pipeline.preprocess(item) if self._pipeline.preprocess else item
        except TraxelError:
            raise
        except Exception as error:
            raise UsageError(f"preprocess fails on {what} ({summarize(error)}).") from error
        inputs, target, weight = fields_of(what, example, self._pipeline)
        target, weight = (
            to_numbers(f"The values in {what}", part) for part in (target, 1.0 if weight is None else weight)
        )
        leaves, structure = jax.tree.flatten(Batch(inputs, target, weight), lambda node: is_list(node) or node is None)
        return [to_numbers(f"The values in {what}", leaf) for leaf in leaves], structure

    def _form(self, leaves: Sequence[npt.NDArray[Any]]) -> list[Any]:
        return [
            (leaf.ndim, leaf.shape[is_sequence:]) for leaf, is_sequence in zip(leaves, self._is_sequence, strict=True)
        ]

    def _find_sequences(self, examples: Sequence[Sequence[npt.NDArray[Any]]]) -> list[bool]:
        """They are the input whose length varies most, and whatever is always as long as that."""
        lengths = [[len(leaf) if leaf.ndim else None for leaf in column] for column in zip(*examples, strict=True)]
        candidates = [each for each in lengths[:-2] if None not in each]
        if not candidates:
            raise UsageError(
                f"bucket_boundaries is for sequences, and the inputs of {self._name} are none. Leave it out."
            )
        lead = max(candidates, key=lambda each: len(set(each)))
        return [each == lead for each in lengths]


def _pad(sequences: Sequence[npt.NDArray[Any]], length: int) -> npt.NDArray[Any]:
    # NumPy takes an empty list for floats.
    dtype = np.result_type(*({sequence.dtype for sequence in sequences if len(sequence)} or {np.dtype(bool)}))
    padded = np.zeros((len(sequences), length, *sequences[0].shape[1:]), dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
