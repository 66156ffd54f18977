"""A training run's record of all that it plays."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.rl.batches import blank_observations
from traxel.rl.datasets.minari_files import check_destination, write_minari
from traxel.rl.datasets.played import Played, episodes_among, numbered
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.replay.cells import Cells
from traxel.trainer.named_arrays import NamedArrays, leaves_by_name

logger = logging.getLogger(__name__)


class Dump(Played):
    """It is saved with the checkpoints, so a kill neither loses nor repeats a step. The dataset is made from those."""

    def __init__(self, path: Path, network: PolicyNetwork, n_envs: int, environment: Mapping[str, Any] | None) -> None:
        check_destination(path)
        super().__init__(network.distribution, n_envs)
        self._path, self._environment, self._n_envs = path, environment, n_envs
        self._spaces = network.observation_space, network.action_space

    def start(self, saved: NamedArrays, saved_path: str | None, episodes_go_on: bool) -> None:
        """Takes the state and the setting from the run's own checkpoint, if it has one."""
        is_ours = saved and saved_path and Path(saved_path).resolve() == self._path.resolve()
        if not is_ours and any(self._path.glob("*")):
            raise UsageError(
                f"trajectory_dump_dir {self._path} holds a dataset that is not this run's, and would be replaced. "
                "Move it, or name another folder."
            )
        self.pieces, self.n_cells = [], int(saved.get("n_cells", 0))
        self.tails = saved["tails"] if saved and episodes_go_on else np.zeros(self._n_envs, np.int32)

    def state(self) -> dict[str, Any]:
        return {"n_cells": np.int64(self.n_cells), "tails": self.tails}

    def write(self, saved_rows: Iterable[tuple[int, NamedArrays]]) -> None:
        """Takes the segments that are whole, each with its first row."""
        if self.n_cells:
            pieces = itertools.chain(self._as_cells(saved_rows), numbered(self.pieces, self.first_held_row))
            episodes = (episode for episode in episodes_among(pieces) if len(episode.back) > 1)
            counts = write_minari(self._path, episodes, self._spaces, self._environment)
            logger.info("Wrote %d episodes, %d steps, to %s.", *counts, self._path)

    def _as_cells(self, saved_rows: Iterable[tuple[int, NamedArrays]]) -> Iterator[tuple[int, Cells]]:
        form = Cells(blank_observations(self._spaces[0], 1), 0, 0, 0, 0, 0)
        for start, rows in saved_rows:
            yield start, jax.tree.unflatten(jax.tree.structure(form), map(rows.get, leaves_by_name(form)))
