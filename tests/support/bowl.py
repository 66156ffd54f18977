"""A trainer whose loss is known beforehand, so that a study's every decision can be worked out by hand."""

import math

import gin
import jax.numpy as jnp

from traxel import UsageError, trainer


def loss_of(x, y, seed, step):
    return (x - 0.3) ** 2 + y / 100 + seed / 1000 + 1 / step


@gin.configurable
class Bowl(trainer.Trainer):
    """It is refused a negative `y`, and diverges with one of 99."""

    declared_metrics = tuple(trainer.Metric(tag, "As `measure` gives it.", mode="eval") for tag in ("loss", "x"))

    def __init__(self, output_dir=None, x=0.0, y=0, **settings):
        if y < 0:
            raise UsageError("y must not be negative.")
        self.x, self.y = x, y
        super().__init__(output_dir, **settings)

    def init_learner(self, key):
        return trainer.Learner({"w": jnp.zeros(1)}, {}, {}, {})

    def train_step(self, key, clock):
        return {"loss": math.nan if self.y == 99 else 1.0}

    def measure(self, key):
        return {"loss": loss_of(self.x, self.y, self.random_seed, self.step), "x": self.x}
