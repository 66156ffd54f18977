"""The dataset that fills a new replay buffer before collection starts."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path

from traxel.errors import UsageError
from traxel.rl.datasets.dataset import Dataset
from traxel.rl.datasets.formats import NoDatasetError, open_dataset, use_masks
from traxel.rl.datasets.logged_steps import LoggedSteps
from traxel.rl.masks import is_masked
from traxel.rl.replay.transitions import Transitions
from traxel.rl.spaces import Space

logger = logging.getLogger(__name__)


class Prefill:
    """The replay is saved with the run, so a resume does not need the dataset to be there any more."""

    def __init__(self, source: Path | LoggedSteps) -> None:
        self._source = source

    @functools.cached_property
    def dataset(self) -> Dataset:
        return open_dataset(self._source)

    def read(self, capacity: int, observation_space: Space, action_space: Space) -> Iterator[Transitions]:
        """Skips the shards that later ones would push out of the replay."""
        if is_masked(observation_space):
            use_masks(self.dataset, action_masks=True)
        self.dataset.adopt_spaces(observation_space, action_space)
        sizes = self.dataset.shard_sizes
        if capacity < sum(sizes):
            logger.info("replay_capacity keeps the last %d of prefill_dataset's %d observations.", capacity, sum(sizes))
        for shard in range(len(sizes)):
            if sum(sizes[shard + 1 :]) < capacity:
                yield from self.dataset.read(shard)

    def check_filled(self, fingerprint: str | None, was_prefilled: bool) -> None:
        """Refuses a saved replay that this did not fill. Without both fingerprints, any prefill counts as this one."""
        try:
            is_same = self.dataset.fingerprint() == fingerprint if fingerprint else was_prefilled
        except NoDatasetError:
            is_same = was_prefilled
        if not is_same:
            raise UsageError(
                f"This run has a replay buffer, which prefill_dataset {self._source} did not fill and cannot fill now. "
                "To go on with that buffer, set prefill_dataset=None. To start from this dataset, give a new "
                "output_dir; init_checkpoint carries weights over."
            )
