"""A training run's record of all that it plays."""

import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.rl.batches import blank_observations
from traxel.rl.datasets.minari_writing import check_destination, read_notes, write_minari
from traxel.rl.datasets.played import Played, episodes_among, numbered
from traxel.rl.datasets.stored_keys import stand_ins
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.replay.cells import Cells, take
from traxel.trainer.named_arrays import NamedArrays, leaves_by_name

logger = logging.getLogger(__name__)


class Dump(Played):
    """It is saved with the checkpoints, so a kill neither loses nor repeats a step. The dataset is made from those.

    A dataset notes a checksum of the rows that it was made from, and is replaced only by one that begins with them.
    """

    def __init__(self, path: Path, network: PolicyNetwork, n_envs: int, environment: Mapping[str, Any] | None) -> None:
        check_destination(path, overwrite=True)
        stand_ins(network.observation_space)  # A key that cannot be stored is refused now, and not at the run's end.
        super().__init__(network.distribution, n_envs)
        self._path, self._environment, self._n_envs = path, environment, n_envs
        self._spaces = network.observation_space, network.action_space

    def start(self, saved: NamedArrays, saved_path: str | None, episodes_go_on: bool) -> None:
        """Takes the state and the setting from the run's own checkpoint, if it has one."""
        self.pieces, self.n_cells = [], int(saved.get("n_cells", 0))
        self.tails = saved["tails"] if saved and episodes_go_on else np.zeros(self._n_envs, np.int32)
        has_played_for_it = self.n_cells and saved_path and Path(saved_path).resolve() == self._path.resolve()
        notes = read_notes(self._path)
        if notes is not None and not (has_played_for_it and (not notes or "play" in notes)):
            raise UsageError(
                f"trajectory_dump_dir {self._path} holds a dataset that is not this run's, and would be replaced. "
                "Move it, or name another folder."
            )
        # One that is older than the notes was made from at most the rows so far.
        self._n_cells_without_notes = self.n_cells if notes == {} else None

    def state(self) -> dict[str, Any]:
        return {"n_cells": np.int64(self.n_cells), "tails": self.tails}

    def write(self, saved_rows: Iterable[tuple[int, NamedArrays]]) -> None:
        """Takes the segments that are whole, each with its first row."""
        if self.n_cells:
            pieces = itertools.chain(self._as_cells(saved_rows), numbered(self.pieces, self.first_held_row))
            checksum = _Checksum(self.n_cells)
            episodes = (each for each in episodes_among(self._checked(pieces, checksum)) if len(each.back) > 1)
            counts = write_minari(
                self._path, episodes, self._spaces, self._environment, overwrite=True, notes={"play": checksum.note}
            )
            logger.info("Wrote %d episodes, %d steps, to %s.", *counts, self._path)

    def _as_cells(self, saved_rows: Iterable[tuple[int, NamedArrays]]) -> Iterator[tuple[int, Cells]]:
        form = Cells(blank_observations(self._spaces[0], 1), 0, 0, 0, 0, 0)
        for start, rows in saved_rows:
            yield start, jax.tree.unflatten(jax.tree.structure(form), map(rows.get, leaves_by_name(form)))

    def _checked(self, pieces: Iterable[tuple[int, Cells]], checksum: "_Checksum") -> Iterator[tuple[int, Cells]]:
        """Raises after the last piece, if the folder holds steps that are not among them."""
        notes = read_notes(self._path)
        earlier = (notes or {}).get("play", {})
        shared = _Checksum(earlier.get("end_row", self._n_cells_without_notes or 0))
        for start, cells in pieces:
            checksum.add(start, cells)
            shared.add(start, cells)
            yield start, cells
        notes = read_notes(self._path)  # Another run may have ended meanwhile.
        if notes is not None and not (
            notes.get("play") == shared.note if notes else shared.note["n_rows"] == self._n_cells_without_notes
        ):
            raise UsageError(
                f"trajectory_dump_dir {self._path} holds steps that this run's record of play lacks, so it was not "
                "replaced. Move it away, and go on with the run: its own dataset is then written."
            )


class _Checksum:
    """Of the rows before `end_row`, however they are cut into pieces. `note` is plain data, and always up to date."""

    def __init__(self, end_row: int) -> None:
        self.note: dict[str, Any] = {"end_row": end_row, "n_rows": 0, "checksums": {}}

    def add(self, start: int, cells: Cells) -> None:
        cells, sums = take(cells, slice(max(self.note["end_row"] - start, 0))), self.note["checksums"]
        self.note["n_rows"] += len(cells.back)
        for name, leaf in leaves_by_name(cells).items():
            sums[name] = zlib.crc32(leaf.tobytes(), sums.get(name, 0))
