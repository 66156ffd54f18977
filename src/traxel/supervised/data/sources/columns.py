"""Opens data that is given as columns: a tuple or dict of arrays, a data frame, or a `.npz` file."""

from collections.abc import Mapping
from typing import Any

import jax

from traxel.supervised.data.batch import Batch, is_list, to_numbers
from traxel.supervised.data.files.arrays import PickledError
from traxel.supervised.data.sources.kinds import Arrays, Indexed
from traxel.supervised.data.sources.mapped import guarded
from traxel.supervised.data.sources.reader import Reader, copy_of
from traxel.supervised.data.sources.rows import Rows, as_dict, common_length, is_frame, lengths_of


def is_columns(source: Any) -> bool:
    """A short list could also be a few examples, each a tuple or a dict."""
    if isinstance(source, Mapping) or is_frame(source):
        return True
    is_short = isinstance(source, tuple | list) and len(source) in (2, 3)
    return is_short and not all(isinstance(part, tuple | Mapping) for part in source)


def open_columns(reader: Reader, source: Any) -> Arrays | Indexed:
    name, pipeline = reader.name, reader.pipeline
    source = as_dict(source) if is_frame(source) else source
    if not pipeline.preprocess and not pipeline.bucket_boundaries:
        return _as_arrays(name, reader.fields_of(name, source))
    if not isinstance(source, Mapping):
        source = tuple(source)
    elif pipeline.preprocess:
        reader, source = _for_preprocess(reader, source)
    else:
        reader, source = reader.without_keys(), tuple(filter(_is_given, reader.fields_of(name, source)))
    return Indexed(reader, Rows(name, jax.tree.map(guarded, source, is_leaf=is_list)))


def _as_arrays(name: str, fields: Batch) -> Arrays:
    columns = Batch(
        *(
            jax.tree.map(
                lambda leaf, what=what: guarded(to_numbers(f"The {what} of {name}", leaf)),
                part,
                is_leaf=is_list if what == "inputs" else _is_given,
            )
            for what, part in fields._asdict().items()
        )
    )
    common_length(name, columns)
    return Arrays(columns)


def _for_preprocess(reader: Reader, source: Mapping[Any, Any]) -> tuple[Reader, dict[Any, Any]]:
    """One file often holds several sets. This one is the columns as long as those that are named or looked up."""
    columns, refusals = _readable(source)
    lengths = {key: set(lengths_of(column)) for key, column in columns.items()}
    if not refusals and not reader.has_own_keys and len(set(map(frozenset, lengths.values()))) < 2:
        return reader, columns
    have_rows = [key for key, found in lengths.items() if all(found)]
    first = _WatchedRow({key: Rows(reader.name, (columns[key],))[0][0] for key in have_rows}, refusals)
    if first and not isinstance(reader.preprocess(0, first), Mapping) and first.used >= set(reader.keys):
        reader = reader.without_keys()  # They agree with what preprocess picks.
    named, used = ({key: columns[key] for key in have_rows if key in keys} for keys in (reader.keys, first.used))
    length = common_length(reader.name, (reader.has_own_keys and named) or used or named or columns)
    return reader, type(columns)((key, column) for key, column in columns.items() if lengths[key] == {length})


def _readable(source: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, PickledError]]:
    if isinstance(source, dict):
        return as_dict(source), {}
    columns, refusals = {}, {}
    for key in source:
        try:
            columns[key] = source[key]
        except PickledError as error:
            refusals[key] = error
    return columns, refusals


class _WatchedRow(dict[Any, Any]):
    """Notes which keys are looked up."""

    def __init__(self, row: dict[Any, Any], refusals: Mapping[Any, Exception]) -> None:
        super().__init__(copy_of(row))
        self.used: set[Any] = set()
        self._refusals = refusals

    def __getitem__(self, key: Any) -> Any:
        if key in self._refusals:
            raise self._refusals[key]
        self.used.add(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self or key in self._refusals else default

    def pop(self, key: Any, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)


def _is_given(node: Any) -> bool:
    return node is not None
