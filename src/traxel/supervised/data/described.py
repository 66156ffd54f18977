"""Arrays that know more about their data than the numbers."""

from typing import Any

from traxel.models.model import Tree


class Described(tuple[Any, ...]):
    """Plain `(inputs, targets[, weights])`, which can also fill in what a model leaves to its data.

    Attributes:
      codec: What turned text into these tokens, if they are.
    """

    codec: Any = None

    def completed(self, module: Any) -> Any:
        return module

    def fitted(self, module: Any, model_state: Tree) -> Tree:
        """Returns the state that a new run starts from."""
        return model_state
