"""Examples for an encoder-decoder, which reads its target as well as its source."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.supervised.data.batch import Batch, to_numbers

_SHORTEST_BUCKET = 16


def buckets_up_to(length: int) -> tuple[int, ...]:
    powers = (2**n for n in range(length.bit_length()))
    return (*(power for power in powers if _SHORTEST_BUCKET <= power < length), length)


def teacher_forced(what: str, example: Batch) -> Batch:
    """Gives the model `(source, target)`, without the zeros that pad them. A zero that has a weight stays."""
    if isinstance(example.inputs, tuple | dict):
        raise UsageError(f"The source of {what} must be one sequence of tokens. Give (source, target) as the example.")
    source, target = (_as_tokens(what, part) for part in example[:2])
    weights = None if example.weights is None else to_numbers(f"The weights of {what}", example.weights)
    counts = target != 0
    if weights is not None and weights.ndim:
        if weights.shape != target.shape:
            raise UsageError(f"The target of {what} has {len(target)} tokens, and {weights.shape} weights. Match them.")
        counts = counts | (weights != 0)
        weights = weights[: _end_of(counts)]
    target = target[: _end_of(counts)]
    return Batch((source[: _end_of(source != 0)], target), target, weights)


def common_end_token(targets: Iterable[npt.NDArray[Any]]) -> int | None:
    """Returns the token that ends each of them and stands nowhere else, if there is one."""
    targets = [target for target in targets if len(target)]
    last = {int(target[-1]) for target in targets}
    if len(last) != 1 or any((target[:-1] == target[-1]).any() for target in targets):
        return None
    return last.pop()


def _as_tokens(what: str, values: Any) -> npt.NDArray[Any]:
    tokens = to_numbers(f"The tokens of {what}", values)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise UsageError(
            f"An encoder-decoder takes sequences of integer tokens, but {what} has {tokens.dtype}{list(tokens.shape)}. "
            "Give (source, target) as the example; if it is a batch, set a Pipeline's is_batched."
        )
    return tokens.astype(np.int64)


def _end_of(counts: npt.NDArray[np.bool_]) -> int:
    return int(np.flatnonzero(counts).max(initial=-1)) + 1
