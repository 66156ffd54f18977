"""What a user sets of a start in imagination."""

import dataclasses

from traxel.errors import UsageError
from traxel.rl.envs.simulated import SimulationSettings
from traxel.settings.checks import Natural, OptionalCount, OptionalNatural, Settings


@dataclasses.dataclass(frozen=True)
class ImaginationSettings(Settings):
    """Training inside the world model of `init_policy_from_world_model_output_dir`, before any real step.

    Attributes:
      n_imagined_steps: How many, rounded up to whole epochs. Schedules count them, and budgets do not.
      imagined_horizon: Cuts an imagined episode at this length. By default it has the real time limit, or else 1,000.
      n_imagined_starts: How many resets of the real environment give first observations. The default is 256.
      imagined_replay_steps: Imagined transitions leave a replay buffer evenly over this many real steps, the oldest
        first. The default is 10,000, and 0 empties the buffer at once.
    """

    n_imagined_steps: Natural = 0
    imagined_horizon: OptionalCount = None
    n_imagined_starts: OptionalCount = None
    imagined_replay_steps: OptionalNatural = None
    simulation: SimulationSettings = dataclasses.field(default_factory=SimulationSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("imagined_horizon", "n_imagined_starts", "imagined_replay_steps"):
            if getattr(self, name) is not None and not self.n_imagined_steps:
                raise UsageError(f"{name} would be ignored, because n_imagined_steps is 0. Raise that.")
