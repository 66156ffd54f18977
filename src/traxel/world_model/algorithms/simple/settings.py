"""SimPLe's settings."""

import dataclasses

from traxel.settings.checks import Count, Settings


@dataclasses.dataclass(frozen=True)
class SimPLeSettings(Settings):
    """SimPLe's settings.

    Attributes:
      replay_capacity: How many of the latest real observations the world model learns from.
      n_simulated_epochs: PPO's epochs inside the world model, for each epoch of real play.
      n_simulated_envs: How many simulated environments a rollout has. Each starts from a real step in the replay
        buffer.
      simulated_horizon: The steps of each simulated environment in a rollout, after which the value bootstraps.
        `batch_size` must divide the whole rollout.
    """

    replay_capacity: Count = 100_000
    n_simulated_epochs: Count = 20
    n_simulated_envs: Count = 32
    simulated_horizon: Count = 64

    @property
    def rollout_size(self) -> int:
        return self.n_simulated_envs * self.simulated_horizon
