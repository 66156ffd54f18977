"""The multilayer perceptron."""

import jax
import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float

from traxel.models.model import Tree
from traxel.models.network import KERNEL_INITIALIZERS, Activation, Initializer, Sizes, StockNetwork, activate
from traxel.settings.checks import Flag, Fraction


class MLP(StockNetwork):
    """A multi-layer perceptron. Its input is flattened, and the parts of a dict or tuple are joined first.

    Attributes:
      layer_widths (list[int]): The width of each layer. The last is the number of outputs.
      activation_fn (str | Callable): The activation: 'relu', 'tanh', 'gelu', 'silu', 'elu', or a function.
      out_activation: Whether the last layer is activated too, as the body of a policy should be.
      dropout: The dropout rate after each activation.
      kernel_init: The initializer: 'lecun_normal', 'orthogonal' (with gain √2), 'glorot_uniform' (Keras's default) or
        'fan_in_uniform' (PyTorch's).
    """

    layer_widths: Sizes = (128, 64)
    activation_fn: Activation = "relu"
    out_activation: Flag = False
    dropout: Fraction = 0.0
    kernel_init: Initializer = "lecun_normal"

    @linen.compact
    def __call__(self, inputs: Tree, train: bool = False) -> Float[Array, "batch width"]:
        x = flatten_features(inputs)
        for index, width in enumerate(self.layer_widths):
            x = linen.Dense(width, kernel_init=KERNEL_INITIALIZERS[self.kernel_init], name=f"dense_{index}")(x)
            if self.out_activation or index < len(self.layer_widths) - 1:
                x = activate(self.activation_fn, x)
                x = linen.Dropout(self.dropout, name=f"dropout_{index}")(x, deterministic=not train)
        return x


def flatten_features(inputs: Tree) -> Float[Array, "batch features"]:
    return jnp.concatenate([jnp.reshape(leaf, (leaf.shape[0], -1)) for leaf in jax.tree.leaves(inputs)], axis=1)
