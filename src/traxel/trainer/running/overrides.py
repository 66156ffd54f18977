"""Lets a base class act round the whole of a subclass's override, and not only round its call of `super()`."""

import functools
from collections.abc import Callable
from typing import Any

Enclosure = Callable[[Any, Callable[[], Any]], Any]
"""Gets the instance and the override's call, which it makes."""


def enclose_override(subclass: type, base: type, name: str, enclosure: Enclosure) -> None:
    """The override may also come from a mixin."""
    method = getattr(subclass, name)
    if method is getattr(base, name) or vars(method).get("encloses") is method:
        return

    @functools.wraps(method)
    def enclosed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return enclosure(self, lambda: method(self, *args, **kwargs))

    vars(enclosed)["encloses"] = enclosed
    setattr(subclass, name, enclosed)


def overrides(instance: object, base: type, name: str) -> bool:
    return getattr(type(instance), name) is not getattr(base, name)
