"""An MLP over a few observations in a row."""

import jax
from flax import linen
from jaxtyping import Array, Float

from traxel.errors import UsageError
from traxel.models.mlp import flatten_features
from traxel.models.model import Tree
from traxel.models.network import Sizes, StockNetwork
from traxel.settings.checks import Count


class FrameStackMLP(StockNetwork):
    """A policy's body that joins the latest observations, then applies ReLU layers and a linear one.

    Attributes:
      n_frames: How many observations it sees. `len_history_for_policy` defaults to this.
      hidden_sizes (list[int]): The widths of the ReLU layers.
      output_size: The width of the linear layer.
    """

    n_frames: Count = 4
    hidden_sizes: Sizes = (64,)
    output_size: Count = 64

    @linen.compact
    def __call__(self, inputs: Tree) -> Float[Array, "batch width"]:
        if self.n_frames > 1 and any(leaf.shape[1:2] != (self.n_frames,) for leaf in jax.tree.leaves(inputs)):
            raise UsageError(
                f"FrameStackMLP.n_frames is {self.n_frames}, but its input has another length on axis 1. "
                "Leave len_history_for_policy out, or make the two equal."
            )
        x = flatten_features(inputs)
        for index, width in enumerate(self.hidden_sizes):
            x = jax.nn.relu(linen.Dense(width, name=f"dense_{index}")(x))
        return linen.Dense(self.output_size, name=f"dense_{len(self.hidden_sizes)}")(x)
