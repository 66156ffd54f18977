"""Labelled examples in memory, and the order in which they are seen."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, summarize
from traxel.models.contract import Tree
from traxel.seeds import derive_key
from traxel.settings.checks import Count, OptionalCount, Settings

Indices = npt.NDArray[np.int64]


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs(Settings):
    """The data for `train`. Each set is `(inputs, targets)` or `(inputs, targets, weights)`."""

    train_data: Any
    eval_data: Any = None
    batch_size: Count = 32
    eval_batch_size: OptionalCount = None


class Batch(NamedTuple):
    """Arrays that lead with one entry for each example. `inputs` may be a dict or tuple of them."""

    inputs: Tree
    targets: npt.NDArray[Any]
    weights: npt.NDArray[np.float32]


class Examples:
    """A checked set of examples. Training addresses it by position, so a resume skips nothing."""

    def __init__(self, name: str, labeled_data: Any) -> None:
        if not isinstance(labeled_data, tuple | list) or len(labeled_data) not in (2, 3):
            raise UsageError(
                f"{name} must be arrays, as (inputs, targets) or (inputs, targets, weights), "
                f"but is a {type(labeled_data).__name__}."
            )
        inputs, targets, *weights = labeled_data
        self.name = name
        targets = _to_array(f"The targets of {name}", targets)
        self.all = Batch(
            jax.tree.map(functools.partial(_to_array, f"The inputs of {name}"), inputs, is_leaf=_is_list),
            targets,
            _to_array(f"The weights of {name}", weights[0] if weights else np.ones(len(targets))).astype("f4"),
        )
        lengths = [len(leaf) for leaf in jax.tree.leaves(self.all)]
        if len(set(lengths)) > 1:
            raise UsageError(f"The arrays of {name} must be equally long, but have lengths {lengths[:-1]}.")
        if self.all.weights.min() < 0 or not self.all.weights.any():
            raise UsageError(f"The weights of {name} must be 0 or more, and not all 0.")
        self._order = functools.lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return len(self.all.targets)

    def blank_inputs(self) -> Tree:
        """A batch of one, to initialize a model with."""
        return jax.tree.map(lambda leaf: np.zeros_like(leaf[:1]), self.all.inputs)

    def cast_inputs_like(self, example: Tree) -> None:
        """Gives the inputs the types that the model was made for."""

        def cast(leaf: Any, like: Any) -> Any:
            converted = leaf.astype(like.dtype, copy=False)
            if like.dtype.kind in "biu" and converted is not leaf and not np.array_equal(converted, leaf):
                raise UsageError(
                    f"The inputs of {self.name} do not fit {like.dtype}, which training had. Rescale them."
                )
            return converted

        self.all = self.all._replace(inputs=jax.tree.map(cast, self.all.inputs, example))

    def take(self, indices: Indices) -> Batch:
        return jax.tree.map(lambda leaf: leaf[indices], self.all)

    def shuffled_batch(self, seed: int, position: int, batch_size: int) -> Batch:
        """Returns the examples from `position` on, in an endless series of freshly shuffled passes."""
        pieces = []
        while batch_size:
            n_passes, offset = divmod(position, len(self))
            pieces.append(self._order(seed, n_passes)[offset : offset + batch_size])
            position, batch_size = position + len(pieces[-1]), batch_size - len(pieces[-1])
        return self.take(np.concatenate(pieces))

    def one_pass(self, batch_size: int) -> Iterator[Batch]:
        """Yields each example once, in batches of one shape: the last is padded with weight 0."""
        for start in range(0, len(self), batch_size):
            batch = self.take(np.arange(start, start + batch_size) % len(self))
            batch.weights[len(self) - start :] = 0
            yield batch

    def _shuffle(self, seed: int, n_passes: int) -> Indices:
        return np.random.default_rng(derive_key(seed, "shuffle", n_passes)).permutation(len(self))


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _to_array(name: str, values: Any) -> npt.NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"{name} must all have one shape ({summarize(error)}). Pad them.") from error
    if array.ndim == 0 or array.dtype.kind in "OSU":
        raise UsageError(f"{name} must be an array of numbers, but are {array.dtype}{list(array.shape)}.")
    if not len(array):
        raise UsageError(f"{name} are empty. Give at least one example.")
    wide, array = array, array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and array is not wide and (has_wrapped := array != wide).any():
        raise UsageError(f"{name} do not fit {array.dtype} in example {np.argwhere(has_wrapped)[0, 0]}. Rescale them.")
    if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
        raise UsageError(f"{name} are not finite in example {np.argwhere(~is_finite)[0, 0]}. Mend or drop it.")
    return array
