"""The convolutional network of the DQN paper (Mnih et al., 2015)."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import linen
from jaxtyping import Array, Float

from traxel.errors import UsageError
from traxel.models.images import Images, as_images, layout_of
from traxel.models.mlp import MLP, flatten_features
from traxel.models.network import KERNEL_INITIALIZERS, Initializer, Sizes, StockNetwork
from traxel.settings.checks import Count, OptionalFlag
from traxel.settings.documentation import documented

LEAST_LARGE_SIDE = 36  # What the default kernels need.
_MOST_SMALL_SIDE = 16


@documented(MLP)
class NatureCNN(StockNetwork):
    """The network of the DQN paper: ReLU convolutions with VALID padding, then one ReLU layer.

    It takes [batch, H, W], [batch, H, W, C] or [batch, C, H, W]. An axis of stacked frames after the batch becomes
    channels.

    Attributes:
      channels (list[int]): The channels of each convolution.
      kernel_sizes (list[int]): The side of each convolution's kernel.
      strides (list[int]): The stride of each convolution.
      width: The width of the last layer.
      channels_first: Whether the channels come before the height and width. None takes the shorter end of the image for
        them, and the last in a tie.
    """

    channels: Sizes = (32, 64, 64)
    kernel_sizes: Sizes = (8, 4, 3)
    strides: Sizes = (4, 2, 1)
    width: Count = 512
    channels_first: OptionalFlag = None
    kernel_init: Initializer = "orthogonal"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.channels) == len(self.kernel_sizes) == len(self.strides):
            raise UsageError("NatureCNN's channels, kernel_sizes and strides must be equally long. Set all three.")

    @linen.compact
    def __call__(self, inputs: Any) -> Float[Array, "batch width"]:
        x, initializer = as_images(self, inputs), KERNEL_INITIALIZERS[self.kernel_init]
        for index, (n, size, stride) in enumerate(zip(self.channels, self.kernel_sizes, self.strides, strict=True)):
            if min(x.shape[1:3]) < size:
                raise UsageError(
                    f"NatureCNN's layer {index} gets images of {x.shape[1]}x{x.shape[2]}, less than its {size}x{size} "
                    "kernel. Give smaller kernel_sizes and strides, or check channels_first."
                )
            layer = linen.Conv(
                n,
                (size, size),
                stride,
                "VALID",
                kernel_init=initializer,
                conv_general_dilated=_convolve,
                name=f"conv_{index}",
            )
            x = jax.nn.relu(layer(x))
        return jax.nn.relu(linen.Dense(self.width, kernel_init=initializer, name="dense")(flatten_features(x)))


def cnn_for(shape: Sequence[int], name: str | None = None) -> NatureCNN:
    """Returns one that suits images of this shape. The smallest is that of MinAtar (Young and Tian, 2019).

    In a small image each pixel is a cell of a grid, so no stride may drop its last row or column.
    """
    (height, width), channels_first = layout_of(shape)
    common: dict[str, Any] = {"channels_first": channels_first, "name": name}
    if min(height, width) >= LEAST_LARGE_SIDE:
        return NatureCNN(**common)
    if min(height, width) <= _MOST_SMALL_SIDE or (height - width) % 2:
        return NatureCNN((16,), (min(3, height, width),), (1,), 128, **common)
    return NatureCNN((16, 32), (4 - height % 2, 3), (2, 1), 128, **common)


def _convolve(x: Images, kernel: Array, strides: Sequence[int], *arguments: Any, **options: Any) -> Images:
    """Folds the stride into the channels where that is exact. A CPU is much quicker at a gradient without strides."""
    n, size = strides[0], kernel.shape[0]
    if n > 1 and size % n == 0 and jax.default_backend() == "cpu":
        height, width = x.shape[1] // n, x.shape[2] // n
        x = x[:, : height * n, : width * n].reshape(x.shape[0], height, n, width, -1)
        x = x.swapaxes(2, 3).reshape(x.shape[0], height, width, -1)
        kernel = kernel.reshape(size // n, n, size // n, -1, kernel.shape[3]).swapaxes(1, 2)
        kernel, strides = kernel.reshape(size // n, size // n, -1, kernel.shape[4]), (1, 1)
    return jax.lax.conv_general_dilated(x, kernel, strides, *arguments, **options)
