"""A plain convolutional classifier."""

from typing import Any

import jax
from flax import linen
from jaxtyping import Array, Float

from traxel.errors import UsageError
from traxel.models.images import Images, as_images
from traxel.models.mlp import MLP
from traxel.models.nature_cnn import NatureCNN
from traxel.models.network import Sizes, StockNetwork
from traxel.settings.checks import Count, Fraction, OptionalFlag
from traxel.settings.documentation import documented


@documented(NatureCNN)
class CNN(StockNetwork):
    """An image classifier: blocks of a convolution, 2x2 max-pooling and ReLU, and then an MLP.

    Attributes:
      channels (list[int]): The channels of each block.
      kernel_size: The side of each convolution's kernel.
      layer_widths (list[int]): The widths of the MLP's layers. The last is the number of outputs.
      dropout: The dropout rate in the MLP.
    """

    channels: Sizes = (32, 64)
    kernel_size: Count = 3
    layer_widths: Sizes = (128, 10)
    dropout: Fraction = 0.0
    channels_first: OptionalFlag = None

    @linen.compact
    def __call__(self, inputs: Any, train: bool = False) -> Float[Array, "batch width"]:
        x = as_images(self, inputs)
        if min(x.shape[1:3]) < 2 ** len(self.channels):
            raise UsageError(
                f"CNN halves its images {len(self.channels)} times, and they are {x.shape[1]}x{x.shape[2]}. "
                "Give fewer channels, or check channels_first."
            )
        for index, n_channels in enumerate(self.channels):
            x = linen.Conv(n_channels, (self.kernel_size, self.kernel_size), name=f"conv_{index}")(x)
            x = jax.nn.relu(_max_pool(x))
        return MLP(self.layer_widths, dropout=self.dropout, name="head")(x, train)


def _max_pool(x: Images) -> Images:
    """By reshaping, because the gradient of XLA's own pooling is slow on a CPU."""
    height, width = x.shape[1] // 2, x.shape[2] // 2
    return x[:, : 2 * height, : 2 * width].reshape(x.shape[0], height, 2, width, 2, x.shape[3]).max(axis=(2, 4))
