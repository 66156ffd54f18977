"""A network for inputs of several parts, some of which are images."""

from typing import Annotated, Any

import jax
from flax import linen
from jaxtyping import Array, Float

from traxel.errors import UsageError
from traxel.models.mlp import MLP
from traxel.models.model import Tree
from traxel.models.names import names_of
from traxel.models.nature_cnn import cnn_for
from traxel.models.network import Sizes, StockNetwork
from traxel.settings import checks


class MultiInputCNN(StockNetwork):
    """Gives each image of a dict or tuple a `NatureCNN` of its size. ReLU layers then join those with the other parts.

    Attributes:
      images (list[str] | None): The paths of the parts that are images, such as 'camera' or 'views/0'. None means those
        with three or more axes after the batch.
      layer_widths (list[int]): The widths of the joining layers. The last is the number of outputs.
    """

    images: Annotated[Any, checks.optional(checks.tuple_of(checks.text))] = None
    layer_widths: Sizes = (128,)

    @linen.compact
    def __call__(self, inputs: Tree) -> Float[Array, "batch width"]:
        parts = dict(zip(names_of(inputs), jax.tree.leaves(inputs), strict=True))
        images = self.images or [name for name, part in parts.items() if part.ndim > 3]
        if not images or any(name not in parts or parts[name].ndim not in (3, 4, 5) for name in images):
            shapes = {name: part.shape[1:] for name, part in parts.items()}
            raise UsageError(
                f"MultiInputCNN.images is {self.images}, and must name images among its input's parts: {shapes}."
            )
        for index, name in enumerate(images):
            parts[name] = cnn_for(parts[name].shape[1:][-3:], name=f"cnn_{index}")(parts[name])
        return MLP(self.layer_widths, out_activation=True, kernel_init="orthogonal", name="join")(list(parts.values()))
