"""Keeps a data frame's columns in the order that a model was trained on, since the model sees only their positions."""

from collections.abc import Sequence
from typing import Any

from traxel.errors import UsageError
from traxel.supervised.data.sources.rows import is_frame


def column_names(inputs: Any) -> list[str] | None:
    return list(map(str, inputs.columns)) if is_frame(inputs) else None


def in_order(what: str, inputs: Any, trained: Sequence[str] | None) -> Any:
    """Returns anything but a frame as it is."""
    names = column_names(inputs)
    if trained is None or names is None or names == list(trained):
        return inputs
    if sorted(names) != sorted(set(trained)) or len(names) != len(trained):
        lacking, extra = (
            [name for name in one if name not in other] for one, other in [(trained, names), (names, trained)]
        )
        raise UsageError(
            f"The columns of {what} are not those that the model is trained on: it lacks {lacking}, and adds {extra}. "
            "Give the same columns, as frame.reindex(columns=..., fill_value=0) does for dummies; or give an array."
        )
    by_name = dict(zip(names, inputs.columns, strict=True))
    return inputs[[by_name[name] for name in trained]]
