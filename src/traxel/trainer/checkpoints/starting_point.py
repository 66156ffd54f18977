"""Finds the checkpoint that a run goes on from: its folder's own, or another's."""

from pathlib import Path
from typing import NamedTuple

from traxel.errors import UsageError
from traxel.secrets import redact_text
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.reading import read_checkpoint, read_latest
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage


class StartingPoint(NamedTuple):
    """All of it is empty for a new run.

    Attributes:
      stored: The folder's latest checkpoint, which may be the initial one.
      checkpoint: The one to start from: the same, or in a new branch the one that `resume_from` names.
      kept_steps: The steps that have a checkpoint in the folder; in a new branch, its first.
      origin: The checkpoint in another folder that the run branched from.
    """

    stored: Checkpoint | None = None
    checkpoint: Checkpoint | None = None
    kept_steps: tuple[int, ...] = ()
    origin: str | None = None

    @property
    def own(self) -> Checkpoint | None:
        """The folder's latest checkpoint, if the run there has trained."""
        return _if_trained(self.stored)

    @property
    def resumed(self) -> Checkpoint | None:
        """The one to start from, if that has trained."""
        return _if_trained(self.checkpoint)

    @property
    def is_new_branch(self) -> bool:
        return self.checkpoint is not self.stored


def find_starting_point(storage: Storage | None, resume_from: Path | None) -> StartingPoint:
    stored = read_latest(storage) if storage else None
    own, origin = _if_trained(stored), redact_text(str(resume_from)) if resume_from else None
    if resume_from and own is None:
        branched = _read_to_branch(resume_from)
        return StartingPoint(stored, branched, (branched.step,), origin)
    if storage and own and origin not in (None, own.origin):
        raise UsageError(
            f"{storage.locate('')} already holds a run at step {own.step}, and resume_from would "
            f"overwrite it. To go on from {origin}, give a new output_dir."
        )
    return StartingPoint(
        stored, stored, tuple(layout.kept_steps(storage) if storage else ()), own.origin if own else None
    )


def _read_to_branch(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path, with_side_files=True)
    if checkpoint.is_initial:
        raise UsageError(f"The run in {redact_text(str(path))} has not trained yet. Give it as init_checkpoint.")
    # The other permanent checkpoints, and the best ones, stay behind in that folder.
    permanent = [step for step in checkpoint.permanent_steps if step == checkpoint.step]
    return checkpoint.replace(permanent_steps=permanent, best_checkpoints={})


def _if_trained(checkpoint: Checkpoint | None) -> Checkpoint | None:
    return None if checkpoint and checkpoint.is_initial else checkpoint
