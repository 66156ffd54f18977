"""The sequence lengths that an exported network takes."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

_BOUNDED = re.compile(r"length\d*_up_to_(\d+)")
"""A symbol's name carries its bound, which JAX would check only once the call runs."""


class Lengths(NamedTuple):
    """Those that a network trains on.

    Attributes:
      is_sequence: For each of the inputs' arrays, whether its second axis has such a length.
      may_differ: Whether the sequences of one example have lengths of their own.
      reached: The longest bucket that the data is known to fill. Default ones go far beyond it.
    """

    buckets: Sequence[int]
    is_sequence: Sequence[bool]
    may_differ: bool
    reached: int

    def symbolic(self, examples: Sequence[Any]) -> list[Any]:
        longest = self.buckets[-1]
        names = [f"length{index if self.may_differ else ''}_up_to_{longest}" for index in range(len(examples))]
        bounds = [f"{name} <= {longest}" for name in dict.fromkeys(names)]
        batch, *lengths = jax.export.symbolic_shape(",".join(["batch", *names]), constraints=bounds)
        return self._shapes(examples, batch, lengths)

    def other_buckets(self, examples: Sequence[Any]) -> list[list[Any]]:
        own = examples[list(self.is_sequence).index(True)].shape[1]
        others = [length for length in self.buckets if length != own and length <= self.reached]
        return [self._shapes(examples, 1, [length] * len(examples)) for length in others]

    def _shapes(self, examples: Sequence[Any], batch: Any, lengths: Sequence[Any]) -> list[Any]:
        return [
            jax.ShapeDtypeStruct((batch, length, *leaf.shape[2:]) if varies else (batch, *leaf.shape[1:]), leaf.dtype)
            for leaf, varies, length in zip(examples, self.is_sequence, lengths, strict=True)
        ]


def fits(given: Sequence[Any], taken: Sequence[Any]) -> bool:
    """Whether arrays have the shapes that an export takes, whatever their batch size."""
    if [leaf.ndim for leaf in given] != [leaf.ndim for leaf in taken]:
        return False
    symbols: dict[str, int] = {}
    for leaf, wanted in zip(given, taken, strict=True):
        for size, allowed in zip(leaf.shape[1:], wanted.shape[1:], strict=True):
            if bounded := _BOUNDED.fullmatch(str(allowed)):
                allowed = symbols.setdefault(bounded[0], min(size, int(bounded[1])))
            if size != allowed:
                return False
    return True


def shapes_as_text(taken: Sequence[Any]) -> str:
    return " with ".join(_BOUNDED.sub(r"up to \1", str(leaf.shape[1:])) for leaf in taken)
