"""Refuses a replay buffer, or a batch from one, that memory cannot hold. Only shapes are used, and nothing is made."""

import math
from collections.abc import Callable

import jax

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.settings.memory import check_fits_in_memory
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.state import Learner

MAX_CAPACITY = 1 << 30
_TELLING_BATCH_SIZE = 13


def check_replay_fits(capacity: int, n_bytes: int, devices: Devices | None, fix: str) -> None:
    """`devices` is None for a replay in the host's memory."""
    what = f"A replay buffer of {capacity:,} observations"
    is_split = devices and devices.splits_updates and not capacity % devices.count
    n_copies = devices.count if devices and not is_split else 1
    if devices and devices.first.platform == "cpu":
        n_copies += 1  # It is filled on the host, then copied.
    check_fits_in_memory(what, n_bytes * n_copies, fix, _memory_of(devices) if devices else None)
    if capacity > MAX_CAPACITY:
        raise UsageError(
            f"A replay buffer holds at most {MAX_CAPACITY:,} observations, and this one needs {capacity:,}. {fix}"
        )


def check_batch_fits(name: str, batch_size: int, example_bytes: int, devices: Devices) -> None:
    what = f"A batch of {name}={batch_size:,}"
    check_fits_in_memory(what, batch_size * example_bytes, f"Lower {name}.", _memory_of(devices))


def bytes_held(apply: Callable[[Tree, Tree, Tree], Tree], shapes: Learner, make_inputs: Callable[[int], Tree]) -> int:
    """Returns the least that an update holds for each example: its inputs, and the widest activation."""

    def held(weights: Tree, state: Tree) -> Tree:
        inputs = make_inputs(_TELLING_BATCH_SIZE)
        return inputs, jax.tree.leaves(jax.vjp(lambda at: apply(at, state, inputs), weights)[1])

    inputs, residuals = jax.eval_shape(held, shapes.weights, shapes.model_state)
    weight_shapes = {leaf.shape for leaf in jax.tree.leaves(shapes.weights)}
    activations = [x for x in residuals if x.shape[:1] == (_TELLING_BATCH_SIZE,) and x.shape not in weight_shapes]
    return (n_bytes_of(inputs) + max(map(n_bytes_of, activations), default=0)) // _TELLING_BATCH_SIZE


def n_bytes_of(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _memory_of(devices: Devices) -> int | None:
    """None for devices that use the host's."""
    limit = devices.bytes_of_each
    return limit and limit * devices.count
