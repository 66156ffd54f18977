"""A run's state, as pytrees of arrays."""

from typing import NamedTuple

from traxel.models.model import Tree


class Learner(NamedTuple):
    """What an update reads and writes.

    Attributes:
      weights: What gradients train.
      model_state: What else the model needs to give an output: batch-norm and observation statistics.
      slots: The optimizer's state.
      extras: What only training needs, such as reward statistics and metric accumulators. On resume,
        an entry that new settings gave another shape starts afresh.
    """

    weights: Tree
    model_state: Tree
    slots: Tree
    extras: Tree = ()


class TrainerState(NamedTuple):
    """Everything that decides how a run goes on. Random keys derive from the seed and these counters.

    Attributes:
      step: Updates so far in a supervised run; environment steps in an RL run.
      epoch: Whole epochs so far.
      learner: Weights and optimizer state, replicated over the devices.
      source: Where the data stands: a position in a dataset, or environments in mid-episode.
    """

    step: int
    epoch: int
    learner: Learner
    source: Tree

    @property
    def weights(self) -> Tree:
        return self.learner.weights
