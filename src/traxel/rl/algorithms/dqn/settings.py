"""DQN's settings."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.rl.algorithms.off_policy import OffPolicySettings, Tau
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, Natural, OptionalCount, OptionalLimit
from traxel.trainer.schedules.scheduled import OptionalSchedulable

_MOST_QUANTILES = 1000


@dataclasses.dataclass(frozen=True)
class DQNSettings(OffPolicySettings):
    """DQN's settings.

    Attributes:
      learning_rate: The learning rate. None means 0.001.
      n_interactions_per_round: The environment steps between updates, a multiple of `n_envs`. None means 4, or one step
        of each environment.
      n_updates_per_round: The gradient steps after each round. None means one for every 4 environment steps.
      min_replay_size: The warm-up: no update is made until the replay buffer holds this many observations, or a whole
        dataset.
      n_step_return: How many rewards a target sums before it bootstraps, at most 100. None means 5, or 1 on a dataset
        or with `hindsight`.
      exploration_rate: The epsilon of epsilon-greedy exploration: the chance of a random action while collecting.
        None means a linear decay from 1 to 0.03 over 10,000 steps.
      target_sync_steps: Updates the target network every so many environment steps, before a round's updates.
      target_sync_updates: Updates the target network every so many updates. Set this or `target_sync_steps`. With
        neither, it is 100, or 1 if `target_tau` is below 1.
      target_tau: The fraction of the way that the target network moves each time. Below 1, this is Polyak averaging, or
        a soft update.
      double: Double Q-learning: the trained network chooses the next action, and the target network values it. None
        means True, or False on a dataset.
      dueling: A dueling network, which computes Q as V + A - mean(A).
      loss: The loss of the TD error, 'huber' or 'squared'. None means 'squared', or 'huber' on a dataset.
      n_quantiles: Turns on quantile regression (QR-DQN): learns this many quantiles of each action's return, at most
        1,000, and acts on their mean.
      cql_weight: The coefficient of conservative Q-learning's (CQL) penalty, which keeps offline learning near the
        data. None means 0.3 on a dataset, and otherwise 0.
    """

    max_gradient_norm: OptionalLimit = 10.0
    batch_size: Count = 64
    min_replay_size: Natural = 1000
    exploration_rate: OptionalSchedulable = None
    target_sync_steps: OptionalCount = None
    target_sync_updates: OptionalCount = None
    target_tau: Tau = 1.0
    double: Annotated[bool | None, checks.optional(checks.flag)] = None
    dueling: Flag = False
    loss: Annotated[str | None, checks.optional(checks.one_of(["huber", "squared"]))] = None
    n_quantiles: OptionalCount = None
    cql_weight: Annotated[float | None, checks.optional(checks.number(0))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_sync_steps and self.target_sync_updates:
            raise UsageError("target_sync_steps and target_sync_updates are both set. Set one of them to None.")
        if self.n_quantiles and self.loss == "squared":
            raise UsageError("With n_quantiles the loss is the quantile Huber loss. Leave loss out.")
        if (self.n_quantiles or 0) > _MOST_QUANTILES:
            raise UsageError(f"n_quantiles must be at most {_MOST_QUANTILES:,}, but is {self.n_quantiles:,}.")
        if isinstance(self.exploration_rate, float):
            checks.number(0, 1)("exploration_rate", self.exploration_rate)
