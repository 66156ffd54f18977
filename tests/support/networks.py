"""Networks as users write them."""

import jax.numpy as jnp
from flax import linen

from traxel.models import Model, Transformer, TransformerLM
from traxel.models.sequence.language_model import shift_right

# Its outputs are its inputs times one weight, which starts at 1.
SCALE = Model(lambda key, x: ({"w": jnp.ones(())}, {}), lambda w, state, x, key, train: (w["w"] * x, state))


def tiny_lm(vocab_size=256, **sizes):
    defaults = {"d_model": 16, "d_ff": 32, "n_layers": 1, "n_heads": 2, "max_len": 32, "dropout": 0}
    return TransformerLM(vocab_size, **defaults | sizes)


def tiny_transformer(*vocab_sizes, **sizes):
    defaults = {"d_model": 16, "d_ff": 32, "n_heads": 2, "max_len": 32, "dropout": 0}
    return Transformer(*vocab_sizes, n_encoder_layers=1, n_decoder_layers=1, **defaults | sizes)


class OwnEncoderDecoder(linen.Module):
    vocab_size: int

    @linen.compact
    def __call__(self, pair):
        source, target = pair
        context = (linen.Embed(self.vocab_size, 6)(source) * (source != 0)[..., None]).sum(axis=1, keepdims=True)
        read = linen.Embed(self.vocab_size, 6)(shift_right(target)).cumsum(axis=1)
        return linen.Dense(self.vocab_size)(jnp.sin(context + read))


class OwnBody(linen.Module):
    """Has model state, and takes `len` of its batch, which an export for any batch size cannot."""

    width: int = 6

    @linen.compact
    def __call__(self, x, train=False):
        x = linen.Dense(self.width, name="first")(x.reshape(len(x), -1))
        return jnp.sin(linen.BatchNorm(use_running_average=not train, momentum=0.5)(x))
