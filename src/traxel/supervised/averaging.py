"""An exponential moving average (EMA) of the weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.settings import checks
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.state import Learner


class Averaging:
    """The learner's `weights` are the average, so that all that evaluates, loads or exports gets it unaware.

    The weights that gradients move are the last of its `slots`, as only training needs them.
    """

    def __init__(self, decay: float, devices: Devices) -> None:
        self.decay = checks.number(0, 1)("ema_decay", decay)
        if self.decay == 1:
            raise UsageError("ema_decay must be below 1, or the average would never move. Try 0.999.")
        self._move = devices.jit(self._moved, donate_argnums=0)

    def init(self, learner: Learner) -> Learner:
        if any(
            jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 for x in jax.tree.leaves(learner.weights)
        ):
            raise UsageError(
                "ema_decay needs weights of float32, since its small steps would be lost to rounding. "
                "For mixed precision, keep them so and set compute_dtype."
            )
        return learner._replace(slots=(*learner.slots, learner.weights))

    def around(self, update: Callable[[Learner], Learner], learner: Learner, step: int) -> Learner:
        """Makes the update numbered `step`, from 1, and moves the average after it."""
        # A warm start has replaced the learner's `weights` alone.
        trained = learner.slots[-1] if step > 1 else jax.tree.map(jnp.copy, learner.weights)
        updated = update(learner._replace(weights=trained))
        # As with Adam's bias correction, the average holds nothing of the weights before the first update.
        rate = np.float32((1 - self.decay) / (1 - self.decay**step))
        average = self._move(Learner(learner.weights, (), ()), updated.weights, rate).weights
        return updated._replace(weights=average, slots=(*updated.slots[:-1], updated.weights))

    def _moved(self, average: Learner, weights: Tree, rate: Array) -> Learner:
        """It takes a `Learner`, by which the devices know to shard it."""

        def move(old: Array, new: Array) -> Array:
            return old + rate * (new - old) if jnp.issubdtype(old.dtype, jnp.floating) else new

        return average._replace(weights=jax.tree.map(move, average.weights, weights))
