"""Evaluates the annotations that `from __future__ import annotations` has left as text."""

import __future__

import collections
import inspect
import re
import types
from typing import Any, Union, get_args, get_origin

from traxel.errors import UsageError

# Only a whole annotation can be a group of settings or carry a check, so `Callable[...]` and `X | None` never do.
_MAY_MATTER = re.compile(r"[\w.]+|[\w.]*Annotated\[.*", re.DOTALL)


def evaluated(annotations: dict[str, Any], owner: Any) -> dict[str, Any]:
    """Gives what Python would without that line. Call it while the class or function is being defined.

    `typing.get_type_hints` comes too late for that: it cannot see the names of an enclosing function.
    """
    if not any(isinstance(annotation, str) for annotation in annotations.values()):
        return annotations
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "builtins") == (owner.__module__ or "builtins"):
            frames.append(frame)
    if not frames or not frames[0].f_code.co_flags & __future__.annotations.compiler_flag:
        return annotations
    names = collections.ChainMap(*(frame.f_locals for frame in frames))

    def evaluate(name: str, annotation: Any) -> Any:
        if not isinstance(annotation, str) or not _MAY_MATTER.fullmatch(annotation):
            return annotation
        try:
            return eval(annotation, frames[0].f_globals, names)
        except NameError as error:
            raise UsageError(
                f"{owner.__qualname__} gives {name} the type {annotation}, but {error}. Traxel reads that type to "
                "check the setting, so define or import it above, and not under TYPE_CHECKING."
            ) from error

    return {name: evaluate(name, annotation) for name, annotation in annotations.items()}


def without_none(annotation: Any, owner: Any) -> Any:
    """Returns the `X` of `X | None`. Returns None for any other annotation, and for an `X` that is not defined yet."""
    if isinstance(annotation, str):
        match = re.fullmatch(r"([\w.]+) \| None", annotation)
        try:
            return match and evaluated({"": match[1]}, owner)[""]
        except UsageError:
            return None
    options = get_args(annotation) if get_origin(annotation) in (types.UnionType, Union) else ()
    return options[0] if options[1:] == (types.NoneType,) else None
