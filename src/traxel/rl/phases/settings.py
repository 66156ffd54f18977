"""What a user sets of a start in imagination."""

import dataclasses

from traxel.errors import UsageError
from traxel.rl.envs.simulated import SimulationSettings
from traxel.settings.checks import Natural, OptionalCount, OptionalNatural, Settings


@dataclasses.dataclass(frozen=True)
class ImaginationSettings(Settings):
    """Pretraining in a world model.

    Attributes:
      n_imagined_steps: The steps to train inside the world model before the first real one, rounded up to whole epochs.
        Schedules count them, and budgets do not.
      imagined_horizon: Truncates an imagined episode at this length. None means the real time limit, or else 1,000.
      n_imagined_starts: How many resets of the real environment supply first observations. None means 256.
      imagined_replay_steps: The real steps over which imagined transitions leave the replay buffer, oldest first. None
        means 10,000, and 0 drops them at once.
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
