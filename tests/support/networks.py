"""Networks as users write them."""

import jax.numpy as jnp
from flax import linen


class OwnBody(linen.Module):
    """Has model state, and takes `len` of its batch, which an export for any batch size cannot."""

    width: int = 6

    @linen.compact
    def __call__(self, x, train=False):
        x = linen.Dense(self.width, name="first")(x.reshape(len(x), -1))
        return jnp.sin(linen.BatchNorm(use_running_average=not train, momentum=0.5)(x))
