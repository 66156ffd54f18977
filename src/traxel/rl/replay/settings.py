"""The settings of every trainer that has a replay buffer."""

import dataclasses
from typing import Annotated

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import OptionalCount, OptionalPath, Settings


@dataclasses.dataclass(frozen=True)
class ReplaySettings(Settings):
    """What the replay buffer holds.

    Attributes:
      replay_capacity: In observations: one for each step, and one more for each episode.
      replay_location: Where the observations are: 'device', 'host', or 'auto' for the host if they are large.
      dataset: Trains on this alone, with no collection.
      prefill_dataset: Fills the replay buffer before collection starts.
      n_resident_shards: How many shards of a DQN Replay dataset are in memory at once; 2 by default.
      redraw_every_n: The period, in epochs, at which others take their place; 250 by default.
    """

    replay_capacity: OptionalCount = None
    replay_location: Annotated[str, checks.one_of(["auto", "device", "host"])] = "auto"
    dataset: OptionalPath = None
    prefill_dataset: OptionalPath = None
    n_resident_shards: OptionalCount = None
    redraw_every_n: OptionalCount = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset and self.prefill_dataset:
            raise UsageError("prefill_dataset is for a run that collects, and with a dataset none does. Give only one.")
