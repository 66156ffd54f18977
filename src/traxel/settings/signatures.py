"""The flat signatures, for `typed_as`. Only editors and type checkers need them, so they are in signatures.pyi."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return None
