"""The wide residual network (Zagoruyko and Komodakis, 2016)."""

import functools
from typing import Any

import jax
from flax import linen
from jaxtyping import Array, Float

from traxel.models.images import Images, as_images
from traxel.models.nature_cnn import NatureCNN
from traxel.models.network import StockNetwork
from traxel.settings.checks import Count, Fraction, OptionalFlag
from traxel.settings.documentation import documented

_Conv = functools.partial(linen.Conv, use_bias=False, kernel_init=jax.nn.initializers.he_normal())
_GROUPS = [(16, 1), (32, 2), (64, 2)]  # Channels and stride.


@documented(NatureCNN)
class WideResnet(StockNetwork):
    """A wide residual network: three groups of pre-activation blocks with batch norm, a mean, and a linear layer.

    Attributes:
      n_blocks: The blocks in each group.
      widen_factor: Multiplies the channels of every block.
      n_output_classes: The number of outputs.
      bn_momentum: The momentum of batch norm's running statistics.
    """

    n_blocks: Count = 3
    widen_factor: Count = 1
    n_output_classes: Count = 10
    bn_momentum: Fraction = 0.9
    channels_first: OptionalFlag = None

    @linen.compact
    def __call__(self, inputs: Any, train: bool = False) -> Float[Array, "batch classes"]:
        x = _Conv(16, (3, 3), name="stem")(as_images(self, inputs))
        for group, (n_channels, stride) in enumerate(_GROUPS):
            for index in range(self.n_blocks):
                shape = n_channels * self.widen_factor, stride if index == 0 else 1
                x = _Block(*shape, self.bn_momentum, name=f"block_{group}_{index}")(x, train)
        x = jax.nn.relu(linen.BatchNorm(not train, momentum=self.bn_momentum, name="norm")(x))
        return linen.Dense(self.n_output_classes, name="head")(x.mean(axis=(1, 2)))


class _Block(linen.Module):
    n_channels: int
    stride: int
    momentum: float

    @linen.compact
    def __call__(self, x: Images, train: bool) -> Images:
        activated = jax.nn.relu(linen.BatchNorm(not train, momentum=self.momentum, name="norm_0")(x))
        if x.shape[-1] != self.n_channels or self.stride > 1:
            x = _Conv(self.n_channels, (1, 1), self.stride, name="shortcut")(activated)
        y = _Conv(self.n_channels, (3, 3), self.stride, name="conv_0")(activated)
        y = jax.nn.relu(linen.BatchNorm(not train, momentum=self.momentum, name="norm_1")(y))
        return x + _Conv(self.n_channels, (3, 3), name="conv_1")(y)
