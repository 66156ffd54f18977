"""Turns what a source yields into an example that owns its arrays."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import TraxelError, UsageError, suggest, summarize
from traxel.supervised.data.batch import Batch, is_list, to_numbers
from traxel.supervised.data.pairs import teacher_forced
from traxel.supervised.data.pipeline import Pipeline

_DEFAULT_KEYS = {setting: getattr(Pipeline, setting) for setting in ("input_key", "target_key", "weight_key")}
_MAX_BYTES_COPIED_FOR_PREPROCESS = 2**22  # A larger array is rather a table that all the items refer to.
_NUMERIC = (np.ndarray, np.generic, int, float)


class Example(NamedTuple):
    """`leaves` are the inputs' arrays, which nest as `structure`, the target and the weight.

    `padded_length` is 0 without buckets.
    """

    number: int
    leaves: list[npt.NDArray[Any]]
    structure: Any
    padded_length: int = 0

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)


@dataclasses.dataclass(frozen=True)
class Reader:
    """A source may refill one array for every item, so each must be read before the next is asked for."""

    name: str
    pipeline: Pipeline

    @property
    def keys(self) -> list[Any]:
        """All that name a part of an example."""
        input_key, target_key, weight_key = (getattr(self.pipeline, setting) for setting in _DEFAULT_KEYS)
        inputs = input_key if isinstance(input_key, list | tuple) else [input_key]
        return [*inputs, target_key, *filter(None, [weight_key])]

    @functools.cached_property
    def has_own_keys(self) -> bool:
        return any(getattr(self.pipeline, setting) != key for setting, key in _DEFAULT_KEYS.items())

    def without_keys(self) -> "Reader":
        return Reader(self.name, dataclasses.replace(self.pipeline, **_DEFAULT_KEYS))

    def is_batch(self, item: Any) -> bool:
        """An encoder-decoder's examples have one axis, so its batches can be told by their shape."""
        pipeline = self.pipeline
        can_tell = pipeline.teacher_forcing and not pipeline.preprocess and isinstance(item, tuple | list)
        return pipeline.is_batched or (can_tell and len(item) > 0 and getattr(item[0], "ndim", 0) == 2)

    def read(self, number: int, item: Any) -> Example:
        what = f"example {number} of {self.name}"
        example = self.preprocess(number, copy_of(item)) if self.pipeline.preprocess else item
        fields = self.fields_of(what, example)
        inputs, target, weight = teacher_forced(what, fields) if self.pipeline.teacher_forcing else fields
        leaves, structure = jax.tree.flatten(inputs, _is_one_array)
        leaves += target, 1.0 if weight is None else weight
        return Example(number, [_own_array(what, leaf) for leaf in leaves], structure)

    def preprocess(self, number: int, item: Any) -> Any:
        assert self.pipeline.preprocess
        try:
            return self.pipeline.preprocess(item)
        except TraxelError:
            raise
        except Exception as error:
            raise UsageError(f"preprocess fails on example {number} of {self.name} ({summarize(error)}).") from error

    def fields_of(self, what: str, example: Any) -> Batch:
        """Finds the inputs, targets and weights in one example, or in the columns of all."""
        pipeline = self.pipeline
        if isinstance(example, Mapping):

            def pick(setting: str, key: Any) -> Any:
                if key not in example:
                    known = list(map(str, example))
                    raise UsageError(
                        f"There is no {key!r} in {what}, only {', '.join(known)}. "
                        f"Name the right one as a Pipeline's {setting}.{suggest(str(key), known)}"
                    )
                return example[key]

            keys, weight_key = pipeline.input_key, pipeline.weight_key or ("weights" if "weights" in example else None)
            return Batch(
                {key: pick("input_key", key) for key in keys}
                if isinstance(keys, list | tuple)
                else pick("input_key", keys),
                pick("target_key", pipeline.target_key),
                pick("weight_key", weight_key) if weight_key else None,
            )
        if not isinstance(example, tuple | list) or len(example) not in (2, 3):
            size = f" of length {len(example)}" if isinstance(example, tuple | list) else ""
            raise UsageError(
                f"{what[0].upper()}{what[1:]} must be (inputs, targets), (inputs, targets, weights) or a dict, but is "
                f"a {type(example).__name__}{size}. A Pipeline's preprocess can convert it."
            )
        if self.has_own_keys:
            raise UsageError(
                f"input_key, target_key and weight_key would be ignored, since {what} is no dict. Leave them out."
            )
        return Batch(*example, *[None] * (3 - len(example)))

    @contextlib.contextmanager
    def suspecting_batches(self, first: Example) -> Iterator[None]:
        """Shapes alone cannot tell a batch from a sequence, so this only explains a failure."""
        try:
            yield
        except UsageError as error:
            *inputs, target, _ = first.leaves
            are_tokens = all(leaf.ndim == 1 and leaf.dtype.kind in "iu" for leaf in inputs)
            are_as_long = target.ndim and all(leaf.shape[:1] == target.shape[:1] for leaf in inputs)
            if not are_as_long or are_tokens or self.pipeline.is_batched or self.pipeline.bucket_boundaries:
                raise
            raise UsageError(
                f"The first item of {self.name} looks like a batch of {len(target)}. If it is one, say so: "
                f"Pipeline(data, is_batched=True). Taken as one example, it fails: {error}"
            ) from error


def _is_one_array(node: Any) -> bool:
    return node is None or is_list(node)


def _own_array(what: str, leaf: Any) -> npt.NDArray[Any]:
    if isinstance(leaf, _NUMERIC) and (array := np.array(leaf)).dtype.kind in "biuf":
        return array  # The usual case, which is worth its shortcut: it comes for each part of each example.
    array = to_numbers(f"The values in {what}", leaf)
    return array if is_list(leaf) else array.copy()


def copy_of(item: Any) -> Any:
    """A `preprocess` that works in place would otherwise change the source anew in each pass."""
    kind = type(item)
    if kind is np.ndarray:
        return item.copy() if item.nbytes <= _MAX_BYTES_COPIED_FOR_PREPROCESS else item
    if kind is tuple or (kind is list and len(item) <= len(Batch._fields)):
        return kind(map(copy_of, item))
    if kind is dict or kind is collections.OrderedDict:
        return kind(zip(item, map(copy_of, item.values()), strict=True))
    return item.copy() if kind is list else item
