"""Networks as users write them."""

import jax.numpy as jnp
from flax import linen

from traxel.models import Model, TransformerLM

# Its outputs are its inputs times one weight, which starts at 1.
SCALE = Model(lambda key, x: ({"w": jnp.ones(())}, {}), lambda w, state, x, key, train: (w["w"] * x, state))


def tiny_lm(vocab_size=256, **sizes):
    defaults = {"d_model": 16, "d_ff": 32, "n_layers": 1, "n_heads": 2, "max_len": 32, "dropout": 0}
    return TransformerLM(vocab_size, **defaults | sizes)


class OwnBody(linen.Module):
    """Has model state, and takes `len` of its batch, which an export for any batch size cannot."""

    width: int = 6

    @linen.compact
    def __call__(self, x, train=False):
        x = linen.Dense(self.width, name="first")(x.reshape(len(x), -1))
        return jnp.sin(linen.BatchNorm(use_running_average=not train, momentum=0.5)(x))
