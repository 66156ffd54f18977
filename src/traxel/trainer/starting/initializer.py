"""Makes a new run's learner from its seed."""

import math
from collections.abc import Callable

import jax
from jaxtyping import PRNGKeyArray

from traxel._xla.options import run_once_options
from traxel.errors import UsageError
from traxel.seeds import derive_key
from traxel.settings.memory import check_fits_in_memory
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.named_arrays import leaves_by_name
from traxel.trainer.state import Learner

_MOST_WEIGHTS_MADE_UNOPTIMIZED = 100_000


class Initializer:
    """Compiles once, whatever the seed, and refuses a learner that memory cannot hold before making one.

    Attributes:
      shapes: Those of the learner.
      n_bytes: Its size.
    """

    def __init__(self, init: Callable[[PRNGKeyArray], Learner], devices: Devices, model_name: str) -> None:
        traced = devices.jit(lambda key_data: init(as_key(key_data)))
        self.shapes: Learner = jax.eval_shape(traced, derive_key(0, "weights"))
        if not isinstance(self.shapes, Learner):
            raise UsageError(
                f"init_learner must return a traxel.trainer.Learner, but returns a {type(self.shapes).__name__}."
            )
        self.n_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.shapes))
        _check_size(self.shapes, self.n_bytes, devices, model_name)
        is_small = sum(leaf.size for leaf in jax.tree.leaves(self.shapes.weights)) <= _MOST_WEIGHTS_MADE_UNOPTIMIZED
        self._compiled = devices.jit(traced, compiler_options=run_once_options() if is_small else None)

    def __call__(self, seed: int) -> Learner:
        return self._compiled(derive_key(seed, "weights"))


def _check_size(shapes: Learner, n_bytes: int, devices: Devices, model_name: str) -> None:
    leaves = leaves_by_name(shapes.weights)
    largest = max(leaves, key=lambda name: math.prod(leaves[name].shape), default=None)
    check_fits_in_memory(
        f"The model, {model_name}, with its optimizer's state",
        n_bytes,
        f"Make it smaller: its largest array is {largest}, of shape {leaves[largest].shape if largest else ()}.",
        devices.bytes_for_learner,
    )
