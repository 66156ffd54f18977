"""A run's state, as pytrees of arrays."""

from typing import NamedTuple

from traxel.models.model import Tree


class Learner(NamedTuple):
    """What an update reads and writes.

    Attributes:
      weights (pytree): The parameters that gradients train.
      model_state (pytree): What else the model needs to give an output, such as batch norm's statistics.
      slots (pytree): The optimizer state.
      extras (pytree): What only training needs, such as target networks and reward statistics. On a resume, an entry
        whose shape a new setting has changed starts afresh.
    """

    weights: Tree
    model_state: Tree
    slots: Tree
    extras: Tree = ()


class TrainerState(NamedTuple):
    """Everything that decides how a run goes on. Random keys derive from the seed and these counters.

    Attributes:
      step: The updates so far in a supervised run; the environment steps in an RL run.
      epoch: The whole epochs so far.
      learner: The weights and optimizer state, replicated over the devices.
      source (pytree): Where the data stands: a position in a dataset, or environments in mid-episode.
    """

    step: int
    epoch: int
    learner: Learner
    source: Tree

    @property
    def weights(self) -> Tree:
        """The learner's weights."""
        return self.learner.weights
