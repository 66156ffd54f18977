"""A training run's record of all that it plays."""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.rl.datasets.minari_writing import check_destination, read_notes, write_minari
from traxel.rl.datasets.played import Played, episodes_among, numbered
from traxel.rl.datasets.stored_keys import stand_ins
from traxel.rl.masks import is_masked
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.replay.transitions import StoredTransitions, Transitions, take
from traxel.rl.spaces import map_space
from traxel.trainer.named_arrays import NamedArrays, leaves_by_name

logger = logging.getLogger(__name__)

_HAS_MASKS = "has_masks"
_N_ROWS = "n_cells"  # As checkpoints name it.


class Dump(Played):
    """It is saved with the checkpoints, so a kill neither loses nor repeats a step. The dataset is made from those.

    A dataset notes a checksum of the rows that it was made from, and is replaced only by one that begins with them.
    """

    def __init__(self, path: Path, network: PolicyNetwork, n_envs: int, environment: Mapping[str, Any] | None) -> None:
        check_destination(path, overwrite=True)
        super().__init__(network.distribution, n_envs)
        self._path, self._environment, self._n_envs = path, environment, n_envs
        self._spaces = network.observation_space, network.action_space
        stand_ins(*self._spaces)  # A key that cannot be stored is refused now, and not at the run's end.

    def start(self, saved: NamedArrays, saved_path: str | None, episodes_go_on: bool) -> None:
        """Takes the state and the setting from the run's own checkpoint, if it has one."""
        self.pieces, self.n_rows = [], int(saved.get(_N_ROWS, 0))
        if self.n_rows and (_HAS_MASKS in saved) != is_masked(self._spaces[0]):
            raise UsageError(
                "action_masks has changed, and trajectory_dump_dir cannot hold steps with masks and without. "
                "Set it back, or choose a new output_dir; init_checkpoint carries weights over."
            )
        self.tails = saved["tails"] if saved and episodes_go_on else np.zeros(self._n_envs, np.int32)
        has_played_for_it = self.n_rows and saved_path and Path(saved_path).resolve() == self._path.resolve()
        notes = read_notes(self._path)
        if notes is not None and not (has_played_for_it and (not notes or "play" in notes)):
            raise UsageError(
                f"trajectory_dump_dir {self._path} holds a dataset that is not this run's, and would be replaced. "
                "Move it, or name another folder."
            )
        # One that is older than the notes was made from at most the rows so far.
        self._n_rows_without_notes = self.n_rows if notes == {} else 0

    def state(self) -> dict[str, Any]:
        masks = {_HAS_MASKS: np.True_} if is_masked(self._spaces[0]) else {}
        return {_N_ROWS: np.int64(self.n_rows), "tails": self.tails, **masks}

    def write(self, read_saved: Callable[[], Iterable[tuple[int, NamedArrays]]]) -> None:
        """`read_saved` yields the segments that are whole, each with its first row."""
        if not self.n_rows:
            return
        notes = read_notes(self._path)
        own = _summary(self._pieces(read_saved()), self.n_rows)
        is_free = notes is None or self._extends(notes, self._pieces(read_saved()))
        beside = self._path.with_name(f"{self._path.name}-{zlib.crc32(repr(own).encode()):08x}")
        path = self._path if is_free else beside
        episodes = (each for each in episodes_among(self._pieces(read_saved())) if each.n_rows > 1)
        counts = write_minari(
            path, episodes, self._spaces, self._environment, overwrite=notes is not None, notes={"play": own}
        )
        if not is_free:
            raise UsageError(
                f"trajectory_dump_dir {self._path} holds steps that this run's record of play lacks, so it is left "
                f"as it is, and this run's dataset is in {beside}. Move one of the two."
            )
        logger.info("Wrote %d episodes, %d steps, to %s.", *counts, path)

    def _pieces(self, saved_rows: Iterable[tuple[int, NamedArrays]]) -> Iterator[tuple[int, Transitions]]:
        observation, action = (map_space(lambda _: 0, space) for space in self._spaces)
        form = StoredTransitions(observation, action, 0, 0, 0, 0)
        for start, rows in saved_rows:
            yield start, Transitions(*jax.tree.unflatten(jax.tree.structure(form), map(rows.get, leaves_by_name(form))))
        yield from numbered(self.pieces, self.first_held_row)

    def _extends(self, notes: Mapping[str, Any], pieces: Iterable[tuple[int, Transitions]]) -> bool:
        """Whether the dataset with these notes holds nothing that the pieces lack."""
        if "play" in notes:
            return bool(_summary(pieces, notes["play"]["end_row"]) == notes["play"])
        end_row = 0 if notes else self._n_rows_without_notes
        return bool(end_row and _summary(pieces, end_row)["n_rows"] == end_row)


def _summary(pieces: Iterable[tuple[int, Transitions]], end_row: int) -> dict[str, Any]:
    """Counts and sums the rows before `end_row`, in the same way however they are cut into pieces."""
    n_rows, checksums = 0, dict[str, int]()
    for start, piece in itertools.takewhile(lambda numbered: numbered[0] < end_row, pieces):
        transitions = take(piece, slice(end_row - start))
        n_rows += transitions.n_rows
        for name, leaf in leaves_by_name(StoredTransitions(*transitions)).items():
            checksums[name] = zlib.crc32(leaf.tobytes(), checksums.get(name, 0))
    return {"end_row": end_row, "n_rows": n_rows, "checksums": checksums}
