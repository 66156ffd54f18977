"""The weights that scored best on a run's main curve. They wait in memory for the next save."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from traxel.trainer.checkpoints import recovery
from traxel.trainer.checkpoints.format.checkpoint import BestScore, Checkpoint
from traxel.trainer.checkpoints.format.encoding import DamagedFileError, encode
from traxel.trainer.checkpoints.reading import read_file
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage
from traxel.trainer.storage.background import failed_save
from traxel.trainer.tracking.curves import Curve, Scores, name_of

FILE = f"{layout.kept_folder(layout.BEST_WEIGHTS)}/{layout.RECORD}"


class BestWeights:
    """The file says what it scored, so it stays right even if a kill leaves it ahead of the checkpoint."""

    def __init__(self, storage: Storage, curve: Curve, is_high: bool, is_new_run: bool) -> None:
        self._storage, self._curve, self._sign = storage, curve, 1 if is_high else -1
        self._unwritten: Checkpoint | None = None
        self._to_beat, self._stored_step = -math.inf, -1
        with contextlib.suppress(DamagedFileError):
            stored = None if is_new_run else read_file(storage, FILE).best
            if stored and stored["metric"] == name_of(curve):
                self._to_beat, self._stored_step = self._sign * stored["value"], stored["step"]
        self._has_file = self._to_beat > -math.inf

    def forget_up_to(self, step: int) -> None:
        """Scores on other data cannot be compared, so weights from before it changed are set aside when beaten."""
        if self._stored_step <= step:
            self._to_beat, self._has_file = -math.inf, False

    def note_scores(self, scores: Scores, make_checkpoint: Callable[[], Checkpoint]) -> None:
        if self._curve in scores and self._sign * scores[self._curve] > self._to_beat:
            checkpoint = make_checkpoint().as_snapshot()
            best = BestScore(metric=name_of(self._curve), value=float(scores[self._curve]), step=checkpoint.step)
            self._unwritten, self._to_beat = checkpoint.replace(best=best), self._sign * scores[self._curve]

    def take_writes(self) -> Iterator[Callable[[], None]]:
        checkpoint, self._unwritten = self._unwritten, None
        if checkpoint and not self._has_file:
            self._has_file = True
            # One that is there is by another metric, or a start's with other settings, or the user's own copy.
            yield functools.partial(recovery.set_aside_best_weights, self._storage)
        if checkpoint:
            yield functools.partial(self._write, checkpoint)

    def _write(self, checkpoint: Checkpoint) -> None:
        try:
            self._storage.write(FILE, *encode(checkpoint.to_stored()))
        except OSError as error:
            raise failed_save(checkpoint.step, self._storage.locate(""), error) from error
