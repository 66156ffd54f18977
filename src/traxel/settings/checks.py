"""Types for settings that carry their own range check, and the base class that applies them."""

import dataclasses
import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from traxel.errors import UsageError, suggest
from traxel.secrets import redact, redact_text
from traxel.settings import annotations
from traxel.trax_names import trax_hint
from traxel.urls import is_remote, is_url, open_url

PathLike = str | os.PathLike[str]

Check = Callable[[str, Any], Any]
"""Takes a setting's name and value. Returns the value in its canonical type, or raises `UsageError`."""


def number(low: float = -math.inf, high: float = math.inf, *, exclude_low: bool = False) -> Check:
    if high < math.inf:
        wanted = f"a number above {low:g}, up to {high:g}" if exclude_low else f"a number from {low:g} to {high:g}"
    elif low == -math.inf:
        wanted = "a number"
    else:
        wanted = f"a number above {low:g}" if exclude_low else f"a number, {low:g} or more"

    def check(name: str, value: Any) -> float:
        if not _is_finite_number(value) or not low <= value <= high or (exclude_low and value == low):
            raise UsageError(f"{name} must be {wanted}, but is {value!r}.")
        return float(value)

    return check


def whole_number(low: int) -> Check:
    def check(name: str, value: Any) -> int:
        # A float is welcome if it is whole: people write 1e6 for a million.
        if not _is_finite_number(value) or value != int(value) or value < low:
            raise UsageError(f"{name} must be a whole number, {low} or more, but is {value!r}.")
        return int(value)

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{name} must be text, but is {value!r}.")
    return value


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise UsageError(f"{name} must be a function, but is {value!r}. In gin, write it as a reference: @name.")
    return value


def one_of(options: Iterable[str]) -> Check:
    choices = tuple(options)

    def check(name: str, value: Any) -> str:
        if value not in choices:
            listed = ", ".join(map(repr, choices))
            raise UsageError(f"{name} must be one of {listed}, but is {value!r}.{suggest(str(value), choices)}")
        return value

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def optional_limit(name: str, value: Any) -> float | None:
    """An infinite limit is none."""
    is_none = value is None or (isinstance(value, numbers.Real) and float(value) == math.inf)
    return None if is_none else check_positive(name, value)


def tuple_of(check: Check) -> Check:
    """Accepts a lone value too: `(64)` is a common slip for `(64,)`."""

    def check_each(name: str, value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple | range | np.ndarray) else [value]
        return tuple(check(f"Each of {name}", item) for item in items)

    return check_each


def local_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise UsageError(f"{name} must be a path, but is {redact(value)!r}.")
    if any(ord(character) < 32 for character in str(value)):
        raise UsageError(
            f"{name} holds a control character: {redact_text(str(value))!r}. Inside quotes a backslash starts an "
            "escape, so write the path with forward slashes."
        )
    if is_url(value) and str(value).lower().startswith("file:"):
        return open_url(name, str(value))
    if is_url(str(value)):
        raise UsageError(f"{name} must be a local path, but is the URL {redact_text(str(value))!r}.")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise UsageError(
            f"{name} is {value}, but {Path(value).parts[0]} is no user's home. Write ~/{str(value)[1:]} for a folder "
            f"in your own, or {Path.cwd() / value} for one here."
        ) from None


def path_or_url(name: str, value: Any) -> Path:
    if is_remote(value):
        return value
    return open_url(name, value) if is_url(value) else local_path(name, value)


def check_names(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise UsageError(
            "\n".join(
                f"{owner} has no setting {name!r}.{trax_hint(name, known) or suggest(name, known)}" for name in unknown
            )
        )


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


check_count = whole_number(1)
check_natural = whole_number(0)
check_positive = number(0, exclude_low=True)

Flag = Annotated[bool, flag]
Count = Annotated[int, check_count]
"""The type of a setting that must be a whole number, 1 or more."""
Natural = Annotated[int, check_natural]
Fraction = Annotated[float, number(0, 1)]
"""The type of a setting that must be a number from 0 to 1."""
NonNegative = Annotated[float, number(0)]
"""The type of a setting that must be a number, 0 or more."""
Positive = Annotated[float, check_positive]
OptionalFlag = Annotated[bool | None, optional(flag)]
OptionalText = Annotated[str | None, optional(text)]
OptionalFunction = Annotated[Callable[..., Any] | None, optional(function)]
OptionalCount = Annotated[int | None, optional(check_count)]
OptionalNatural = Annotated[int | None, optional(check_natural)]
OptionalPositive = Annotated[float | None, optional(check_positive)]
OptionalLimit = Annotated[float | None, optional_limit]
OptionalPlace = Annotated[Path | None, optional(path_or_url)]
OptionalPath = Annotated[Path | None, optional(local_path)]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of the settings dataclasses: each field annotated with a `Check` is checked on creation."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (hints := annotations.evaluated(written := inspect.get_annotations(cls), cls)) != written:
            cls.__annotations__ = hints

    def __new__(cls, *args: Any, **options: Any) -> Self:
        check_names(cls.__name__, options, [field.name for field in dataclasses.fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, check in checks_of(type(self)).items():  # type: ignore[arg-type]
            object.__setattr__(self, name, check(name, getattr(self, name)))


@functools.cache
def checks_of(settings_class: type) -> dict[str, Check]:
    hints = {field.name: field.type for field in dataclasses.fields(settings_class)}
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
