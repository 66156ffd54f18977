"""DQN's settings."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.rl.algorithms.off_policy import OffPolicySettings, Tau
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, Natural, OptionalCount, OptionalLimit
from traxel.trainer.schedules.scheduled import Schedulable

_MOST_QUANTILES = 1000


@dataclasses.dataclass(frozen=True)
class DQNSettings(OffPolicySettings):
    """DQN's own settings. By default the learning rate is 0.001, and a round is 4 steps, or one of each environment,
    with an update for every 4. `n_step_return` is 5, or 1 on a dataset or with hindsight.

    Attributes:
      exploration_rate: The chance of a random action while collecting.
      target_sync_steps: The period at which the target network moves, in environment steps.
      target_sync_updates: The same in updates. With neither, it is 100 updates, or 1 if `target_tau` is below 1.
      target_tau: The share of the way that the target network moves. Below 1, this is Polyak averaging.
      double: Chooses the next action by the trained network, and values it by the target (van Hasselt et al., 2016).
        It is on by default, except on a dataset.
      dueling: Splits Q into a value and advantages.
      loss: 'huber' or 'squared'. The default is 'squared', or 'huber' on a dataset.
      n_quantiles: Learns so many quantiles of each action's return, and acts on their mean (Dabney et al., 2018).
      cql_weight: The weight of the conservative penalty (Kumar et al., 2020): 0.3 on a dataset, and otherwise 0.
    """

    max_gradient_norm: OptionalLimit = 10.0
    batch_size: Count = 64
    min_replay_size: Natural = 1000
    exploration_rate: Schedulable = 0.1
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
