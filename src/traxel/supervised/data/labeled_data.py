"""Opens whatever a user gives as labelled data."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, Self

from traxel.errors import UsageError, summarize
from traxel.models import Transformer
from traxel.supervised.data.described import Description, description_of
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.data.examples.from_arrays import ArrayExamples
from traxel.supervised.data.examples.one_by_one import SingleExamples
from traxel.supervised.data.files.arrays import read_npz
from traxel.supervised.data.pairs import buckets_up_to
from traxel.supervised.data.pipeline import PartOfPipeline, Pipeline
from traxel.supervised.data.sources.column_order import column_names, in_order
from traxel.supervised.data.sources.columns import is_columns, open_columns
from traxel.supervised.data.sources.kinds import Arrays, Indexed, Source, Stream
from traxel.supervised.data.sources.mapped import guarded
from traxel.supervised.data.sources.reader import Reader

_ENDLESS = -1  # What tf.data calls an infinite cardinality.


class Expected(NamedTuple):
    """What a model expects of every set.

    Attributes:
      columns: The order for inputs that are a data frame.
      buckets: Those of an encoder-decoder's data that names none. Any other model has none.
    """

    columns: Sequence[str] | None = None
    buckets: Sequence[int] = ()

    @classmethod
    def by(cls, module: Any, columns: Sequence[str] | None = None, buckets: Sequence[int] = ()) -> Self:
        return cls(columns, buckets_up_to(module.max_len) if isinstance(module, Transformer) else buckets)


def open_examples(name: str, labeled_data: Any, expected: Expected = Expected()) -> Examples:  # noqa: B008
    pipeline = labeled_data if isinstance(labeled_data, Pipeline) else Pipeline(labeled_data)
    if expected.buckets and not pipeline.teacher_forcing:
        if type(description_of(pipeline)) is not Description:
            raise UsageError(f"An encoder-decoder needs pairs, and {name} has none. See paired_text_files.")
        pipeline = dataclasses.replace(pipeline, teacher_forcing=True)
    if has_default_buckets := pipeline.teacher_forcing and not pipeline.bucket_boundaries:
        pipeline = dataclasses.replace(
            pipeline, bucket_boundaries=tuple(expected.buckets) or buckets_up_to(Transformer.max_len)
        )
    source, own_columns = _open_source(Reader(name, pipeline), pipeline.source, expected.columns)
    if not len(source.head if isinstance(source, Stream) else source):
        raise UsageError(f"There is nothing in {name}: it is empty. Give at least one example.")
    is_pooled = pipeline.bucket_boundaries or (isinstance(source, Stream) and pipeline.shuffle)
    if pipeline.pool_size != Pipeline.pool_size and not is_pooled:
        raise UsageError(
            f"pool_size would be ignored, since {name} has no buckets and is no shuffled stream. Leave it out."
        )
    examples = (
        ArrayExamples(name, pipeline, source)
        if isinstance(source, Arrays)
        else SingleExamples(name, pipeline, source, has_default_buckets)
    )
    examples.columns = own_columns
    if isinstance(pipeline, PartOfPipeline):
        if type(examples.description) is not Description:
            raise UsageError(
                "Examples of text or of episodes overlap or repeat, so Inputs cannot hold some out. "
                "Give eval_fraction to the function that makes them."
            )
        examples.narrow_to(pipeline.part)
    return examples


def _open_source(reader: Reader, source: Any, columns: Sequence[str] | None) -> tuple[Source, list[str] | None]:
    """Also returns the names of the inputs' columns, if they are a data frame."""
    if isinstance(source, str | os.PathLike):
        source = read_npz(source)
    if is_columns(source):
        if reader.pipeline.is_batched:
            raise UsageError(f"is_batched is for a source of batches, and {reader.name} is whole arrays. Leave it out.")
        if isinstance(source, tuple | list) and column_names(source[0]) and not reader.pipeline.preprocess:
            source = in_order(reader.name, source[0], columns), *source[1:]
            return open_columns(reader, source), column_names(source[0])
        return open_columns(reader, source), None
    if (opened := _open_rows(reader, source)) is not None:
        return opened, None
    if callable(source):
        made = _call(reader.name, source)
        return (Stream(reader, source), None) if isinstance(made, Iterator) else _open_source(reader, made, columns)
    raise UsageError(
        f"A {type(source).__name__} cannot be {reader.name}. Give arrays as (inputs, targets), a .npz file, a dataset "
        "with a length and a lookup, or a generator function."
    )


def _open_rows(reader: Reader, source: Any) -> Source | None:
    if hasattr(source, "as_numpy_iterator"):
        return Stream(reader, source.as_numpy_iterator, int(source.cardinality()) == _ENDLESS)
    if isinstance(source, Iterator):
        return Stream(reader, source)
    # PyTorch's streams inherit a lookup that only raises.
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    if isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_stream:
        if reader.pipeline.is_batched:
            return Stream(reader, lambda: map(source.__getitem__, range(len(source))))
        return Indexed(reader, guarded(source))
    return Stream(reader, lambda: source) if isinstance(source, Iterable) else None


def _call(name: str, function: Any) -> Any:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        if not hasattr(function, "__wrapped__"):  # gin fills in the arguments of its wrappers.
            raise UsageError(f"The function that makes {name} must take no arguments ({summarize(error)}).") from error
    return function()
