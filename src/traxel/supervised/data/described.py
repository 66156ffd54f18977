"""Data that knows more about itself than the numbers."""

from collections.abc import Sequence
from typing import Any

from traxel.models.model import Tree
from traxel.supervised.data.pipeline import Pipeline
from traxel.supervised.metrics.per_example import MetricFn, cross_entropy, default_metrics
from traxel.trainer.callbacks.callback import TrainingStepCallback


class Description:
    """A source that can fill in what a model or a run leaves to its data.

    Attributes:
      codec: What turned text into these tokens, if they are.
    """

    codec: Any = None

    @property
    def arrays(self) -> list[Any]:
        """What holds all examples of a dataset that gives them one by one, for its fingerprint."""
        return []

    def longest_example(self) -> int:
        """Returns its number, if that is known without reading them all, or else any."""
        return 0

    def reference(self, number: int) -> str | None:
        """Returns an example's target as the text that it was made from."""
        return None

    def completed(self, module: Any) -> Any:
        return module

    def fitted(self, module: Any, model_state: Tree) -> Tree:
        """Returns the state that a new run starts from."""
        return model_state

    def default_loss(self) -> MetricFn:
        return cross_entropy

    def default_metrics(self, loss_fn: MetricFn) -> dict[str, MetricFn]:
        return default_metrics(loss_fn)

    def default_callbacks(self, module: Any, eval_task: Any) -> Sequence[TrainingStepCallback]:
        """Returns those of a run that is evaluated on this data, which is that of `eval_task`."""
        return ()


class Described(Description, tuple[Any, ...]):
    """Plain `(inputs, targets[, weights])`, with a description."""


def description_of(labeled_data: Any) -> Description:
    """Takes a `Pipeline`, or its bare source."""
    source = labeled_data.source if isinstance(labeled_data, Pipeline) else labeled_data
    return source if isinstance(source, Description) else Description()
