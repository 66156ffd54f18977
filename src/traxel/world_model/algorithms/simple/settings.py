"""SimPLe's settings."""

import dataclasses

from traxel.settings.checks import Count, Settings


@dataclasses.dataclass(frozen=True)
class SimPLeSettings(Settings):
    """SimPLe's own settings. Schedules count real steps.

    Attributes:
      replay_capacity: How many of the latest real observations the world model learns from.
      n_simulated_epochs: PPO's epochs inside the model, in each of SimPLe's.
      n_simulated_envs, simulated_horizon: The shape of each one's rollout. It starts from real steps in the replay.
    """

    replay_capacity: Count = 100_000
    n_simulated_epochs: Count = 20
    n_simulated_envs: Count = 32
    simulated_horizon: Count = 64

    @property
    def rollout_size(self) -> int:
        return self.n_simulated_envs * self.simulated_horizon
