"""A batch of examples, and the checks on its values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, summarize
from traxel.models.model import Tree

Indices = npt.NDArray[np.int64]

_IMAGE_RANK = 3


class Batch(NamedTuple):
    """Arrays that lead with one entry for each example. `inputs` may be a dict or tuple of them."""

    inputs: Tree
    targets: Any
    weights: Any


class Origin(NamedTuple):
    """Where the rows of a batch come from, for messages."""

    name: str
    numbers: Sequence[int] | Indices

    def first(self, is_wrong: npt.NDArray[np.bool_]) -> int:
        return int(self.numbers[int(np.unravel_index(is_wrong.argmax(), is_wrong.shape)[0])])


def is_list(node: Any) -> bool:
    """A list is an array that has not been converted yet, and no nesting of the inputs."""
    return isinstance(node, list)


def to_numbers(what: str, values: Any) -> npt.NDArray[Any]:
    try:
        if hasattr(values, "iloc") and values.ndim == 2 and values.dtypes.nunique() > 1:
            # pandas would make an object of each value where columns of booleans and of numbers meet.
            return np.column_stack([to_numbers(f"{what}, in column {key!r},", part) for key, part in values.items()])
        array = np.asarray(values)
        if array.dtype.kind == "O" and array.size:
            array = np.asarray(array.tolist())
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(
            f"{what} must all have one shape{_first_misfit(values) or f' ({summarize(error)})'}. {RAGGED_FIX}"
        ) from error
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"{what} cannot be read as an array ({summarize(error)}).") from error
    if array.dtype.kind in "OSUTMm":
        raise UsageError(
            f"{what} must be an array of numbers, not {array.dtype}{list(array.shape)}. Convert them in `preprocess`."
        )
    return array


RAGGED_FIX = "Pad or resize them, or for sequences set bucket_boundaries."


def checked(batch: Batch, origin: Origin, id_to_mask: int | None = None) -> Batch:
    """Returns arrays of the types that JAX computes in, with weights that are ready for use."""
    inputs = jax.tree.map(lambda leaf: _narrowed("inputs", leaf, origin), batch.inputs)
    targets = _narrowed("targets", batch.targets, origin)
    weights = np.ones(len(targets), np.float32)
    if batch.weights is not None:
        weights = _narrowed("weights", batch.weights, origin).astype(np.float32)
        if weights.min() < 0:
            raise UsageError(
                f"The weights of {origin.name} are negative in example {origin.first(weights < 0)}. Fix it."
            )
    if id_to_mask is not None:
        weights = spread(weights, targets.shape, origin.name) * (targets != id_to_mask)
    return Batch(inputs, targets, weights)


def spread(weights: npt.NDArray[Any], shape: tuple[int, ...], name: str) -> npt.NDArray[Any]:
    """Gives each target the weight of its example or token."""
    if weights.shape != shape[: weights.ndim]:
        raise UsageError(
            f"The weights of {name} have shape {weights.shape}, and its targets {shape}. "
            "Give one for each example, or one for each target."
        )
    return np.broadcast_to(np.expand_dims(weights, tuple(range(weights.ndim, len(shape)))), shape)


def refuse_raw_pixels(name: str, array: Any, like: Any) -> None:
    if array.dtype == np.uint8 and like.dtype.kind == "f" and array.ndim >= _IMAGE_RANK:
        raise UsageError(
            f"The images of {name} are uint8, but those of training were floats. Convert and scale them alike."
        )


def cast_like(what: str, array: npt.NDArray[Any], like: Any, origin: Origin) -> npt.NDArray[Any]:
    refuse_raw_pixels(origin.name, array, like)
    with np.errstate(all="ignore"):
        converted = array.astype(like.dtype, copy=False)
    if like.dtype.kind in "biu" and converted is not array and (is_lost := converted != array).any():
        raise UsageError(
            f"The {what} of {origin.name} do not fit {like.dtype} in example {origin.first(is_lost)}. "
            "Give all examples one type and scale, in training and in evaluation."
        )
    return converted


def _narrowed(what: str, wide: npt.NDArray[Any], origin: Origin) -> npt.NDArray[Any]:
    dtype = jax.dtypes.canonicalize_dtype(wide.dtype.newbyteorder("="))
    with np.errstate(all="ignore"):
        array = wide.astype(dtype, copy=False)
    if array.dtype.kind in "iu" and array is not wide and (has_wrapped := array != wide).any():
        raise UsageError(
            f"The {what} of {origin.name} do not fit {array.dtype} in example {origin.first(has_wrapped)}. Scale them."
        )
    if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
        raise UsageError(
            f"The {what} of {origin.name} are not finite in example {origin.first(~is_finite)}. Fix or drop it."
        )
    return array


def _first_misfit(values: Any) -> str:
    try:
        shapes = list(map(np.shape, values))
    except ValueError:
        return ""
    misfits = (
        f", but example {n} has {shape} and the first {shapes[0]}"
        for n, shape in enumerate(shapes)
        if shape != shapes[0]
    )
    return next(misfits, "")
