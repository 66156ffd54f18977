"""The three kinds of source: arrays, random-access datasets and streams."""

import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax

from traxel.errors import TraxelError, UsageError, suggest, summarize
from traxel.supervised.data.array_files import read_npz
from traxel.supervised.data.batch import Batch, Indices, is_list, to_numbers
from traxel.supervised.data.pipeline import Pipeline

N_PEEKED = 32
"""How many of the first examples are read to learn the shapes."""

_ENDLESS = -1  # What tf.data calls an infinite cardinality.


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Every example at once, in memory or mapped from a file."""

    columns: Batch

    def __len__(self) -> int:
        return len(self.columns.targets)

    def take(self, indices: Indices) -> Batch:
        return jax.tree.map(lambda leaf: leaf[indices], self.columns)


@dataclasses.dataclass(frozen=True)
class Indexed:
    """Anything with a length and a lookup by number."""

    name: str
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Indices) -> list[Any]:
        numbers = indices.tolist()
        # Hugging Face's and PyTorch's way to fetch many at once. If it fails, single lookups find the culprit.
        if callable(fetch := getattr(self.dataset, "__getitems__", None)):
            try:
                return list(fetch(numbers))
            except Exception:
                pass
        return list(map(self._look_up, numbers))

    def _look_up(self, number: int) -> Any:
        try:
            return self.dataset[number]
        except Exception as error:
            raise UsageError(f"Cannot read example {number} of {self.name} ({summarize(error)}).") from error


class Stream:
    """Examples in the order in which they come.

    Attributes:
      can_restart: False for an iterator that was handed over already started, and so can be read only once.
    """

    def __init__(
        self, name: str, start: Callable[[], Iterable[Any]] | Iterator[Any], is_batched: bool, is_endless: bool = False
    ) -> None:
        self._name, self._start, self._is_batched, self.is_endless = name, start, is_batched, is_endless
        self.can_restart = not isinstance(start, Iterator)
        self._rest: Iterator[Any] | None = self._begin()
        self.head = list(itertools.islice(self._rest, N_PEEKED))
        if self.can_restart:
            self._rest = None

    def one_pass(self) -> Iterator[Any]:
        if self.can_restart:
            return self._begin()
        rest, self._rest = self._rest, None
        if rest is None:
            raise UsageError(
                f"An iterator cannot start again, and that of {self._name} is used up. "
                "Give the function that makes it: my_generator, not my_generator()."
            )
        return itertools.chain(self.head, rest)

    def _begin(self) -> Iterator[Any]:
        number = 0
        try:
            for item in self._start if isinstance(self._start, Iterator) else self._start():
                for example in _rows_of(self._name, item) if self._is_batched else [item]:
                    yield example
                    number += 1
        except TraxelError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot read example {number} of {self._name} ({summarize(error)}).") from error


Source = Arrays | Indexed | Stream


def open_source(name: str, pipeline: Pipeline) -> Source:
    source = _classify(name, pipeline.source, pipeline)
    if pipeline.is_batched and not isinstance(source, Stream):
        raise UsageError(f"is_batched is for streams, and {name} has random access. Leave it out.")
    if not len(source.head if isinstance(source, Stream) else source):
        raise UsageError(f"There is nothing in {name}: it is empty. Give at least one example.")
    return source


def fields_of(what: str, example: Any, pipeline: Pipeline) -> Batch:
    """Finds the inputs, targets and weights in one example, or in the columns of all."""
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
            f"{what[0].upper()}{what[1:]} must be (inputs, targets), (inputs, targets, weights) or a dict, but is a "
            f"{type(example).__name__}{size}. A Pipeline's preprocess can convert it."
        )
    if (pipeline.input_key, pipeline.target_key, pipeline.weight_key) != (
        Pipeline.input_key,
        Pipeline.target_key,
        None,
    ):
        raise UsageError(
            f"input_key, target_key and weight_key would be ignored, since {what} is no dict. Leave them out."
        )
    return Batch(*example, *[None] * (3 - len(example)))


def _classify(name: str, source: Any, pipeline: Pipeline) -> Source:
    if isinstance(source, str | os.PathLike):
        source = read_npz(source)
    if isinstance(source, Mapping) or _is_columns(source):
        return _from_columns(name, source, pipeline)
    if hasattr(source, "as_numpy_iterator"):
        return Stream(name, source.as_numpy_iterator, pipeline.is_batched, int(source.cardinality()) == _ENDLESS)
    if isinstance(source, Iterator):
        return Stream(name, source, pipeline.is_batched)
    # PyTorch's streams inherit a lookup that only raises.
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    if isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_stream:
        return Indexed(name, source)
    if isinstance(source, Iterable):
        return Stream(name, lambda: source, pipeline.is_batched)
    if callable(source):
        made = _call(name, source)
        return (
            Stream(name, source, pipeline.is_batched) if isinstance(made, Iterator) else _classify(name, made, pipeline)
        )
    raise UsageError(
        f"A {type(source).__name__} cannot be {name}. Give arrays as (inputs, targets), a .npz file, a dataset with "
        "a length and a lookup, or a generator function."
    )


def _call(name: str, function: Any) -> Any:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        if not hasattr(function, "__wrapped__"):  # gin fills in the arguments of its wrappers.
            raise UsageError(f"The function that makes {name} must take no arguments ({summarize(error)}).") from error
    return function()


def _is_columns(source: Any) -> bool:
    """A short list could also be a few examples, each a tuple or a dict."""
    if not isinstance(source, tuple | list) or len(source) not in (2, 3):
        return False
    return not all(isinstance(part, tuple | Mapping) for part in source)


def _from_columns(name: str, source: Any, pipeline: Pipeline) -> Source:
    if pipeline.preprocess or pipeline.bucket_boundaries:
        if not pipeline.preprocess and isinstance(source, Mapping):
            fields_of(name, source, pipeline)
        return Indexed(name, _Rows(name, dict(source) if isinstance(source, Mapping) else tuple(source)))
    parts = fields_of(name, source, pipeline)._asdict()
    columns = Batch(
        *(
            jax.tree.map(
                lambda leaf, what=what: to_numbers(f"The {what} of {name}", leaf),
                part,
                is_leaf=is_list if what == "inputs" else _is_given,
            )
            for what, part in parts.items()
        )
    )
    _common_length(name, columns)
    return Arrays(columns)


class _Rows:
    """Shows equally long columns as a dataset of examples."""

    def __init__(self, name: str, columns: Any) -> None:
        parts, self._structure = jax.tree.flatten(columns, lambda node: is_list(node) and node is not columns)
        # A pandas column would look a number up among its labels.
        self._parts: list[Any] = [getattr(part, "iloc", part) for part in parts]
        self._length = _common_length(name, tuple(parts))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Any:
        return jax.tree.unflatten(self._structure, [part[number] for part in self._parts])


def _rows_of(name: str, batch: Any) -> Iterator[Any]:
    rows = _Rows(f"a batch of {name}", dict(batch) if isinstance(batch, Mapping) else batch)
    return map(rows.__getitem__, range(len(rows)))


def _common_length(name: str, columns: Any) -> int:
    leaves = jax.tree.leaves(columns, is_list)
    lengths = [len(leaf) if isinstance(leaf, Sized) and getattr(leaf, "shape", None) != () else None for leaf in leaves]
    if len(set(lengths)) != 1 or lengths[0] is None:
        raise UsageError(
            f"The arrays of {name} must each have one entry for every example, but have lengths {lengths}."
        )
    return lengths[0]


def _is_given(node: Any) -> bool:
    return node is not None
