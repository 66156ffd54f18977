"""Decides when a save is due, and remembers which checkpoints must stay."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from traxel.errors import UsageError
from traxel.trainer.checkpoints.format.checkpoint import BestScore, Checkpoint
from traxel.trainer.checkpoints.starting_point import StartingPoint
from traxel.trainer.settings import RunSettings, SaveSettings
from traxel.trainer.tracking.curves import Curve, Scores, find_curve, main_curve, name_of


class BestCurves(NamedTuple):
    """The curves that choose what is kept as the best.

    Attributes:
      by_label: For each of "highest" and "lowest" that is set.
      main: For the best weights, with whether it is best when high.
    """

    by_label: Mapping[str, Curve] = {}
    main: tuple[Curve, bool] | None = None


def find_best_curves(settings: SaveSettings, eval_curves: Sequence[Curve]) -> BestCurves:
    asked = {"highest": settings.checkpoint_highest, "lowest": settings.checkpoint_lowest}
    by_label = {
        label: find_curve(f"checkpoint_{label}", name, eval_curves) for label, name in asked.items() if name is not None
    }
    main = main_curve(eval_curves)
    # A curve that has a checkpoint of its own needs no second copy of the weights.
    has_own = main and by_label.get("highest" if main[1] else "lowest") == main[0]
    return BestCurves(by_label, None if has_own else main)


class _Period:
    def __init__(self, steps: int | None, seconds: float | None) -> None:
        self._steps, self._seconds = steps, seconds
        self.restart_clock()

    def restart_clock(self) -> None:
        self._start_time = time.monotonic()

    def has_ended(self, previous_step: int, step: int, heeds_clock: bool) -> bool:
        if self._steps and previous_step // self._steps < step // self._steps:
            return True
        return bool(heeds_clock and self._seconds and time.monotonic() - self._start_time >= self._seconds)


class SavePlan:
    """The clock may choose where to save, so only `permanent_steps` and `best` are part of the state.

    Attributes:
      is_requested: A step or the user has asked for a save, which has not started yet.
      is_snapshot_due: The same for a snapshot.
    """

    def __init__(self, run: RunSettings, best_curves: Mapping[str, Curve], start: StartingPoint) -> None:
        self._settings, self._best_curves, self._kept_steps = run.saving, best_curves, start.kept_steps
        self._saves = _Period(run.saving.save_every_steps, cast(float | None, run.saving.save_every_seconds))
        self._snapshots = _Period(run.snapshots.snapshot_every_steps, run.snapshots.snapshot_every_seconds)
        self.is_requested = self.is_snapshot_due = False
        checkpoint = start.resumed
        self.permanent_steps: list[int] = list(checkpoint.permanent_steps) if checkpoint else []
        self.best: dict[str, BestScore] = dict(checkpoint.best_checkpoints) if checkpoint else {}
        # After a fallback the step is saved again, since its first save may not have reached every folder.
        redone_step = checkpoint.step if checkpoint and checkpoint.reading.is_fallback else None
        self._new_best = [label for label, best in self.best.items() if best["step"] == redone_step]

    @property
    def is_due(self) -> bool:
        return self.is_requested or bool(self._new_best)

    def pin_past_steps(self, checkpoint: Checkpoint, is_kept: Callable[[int], bool]) -> None:
        """Handles steps that the user has named after the run had passed them."""
        kept_steps = self._kept_steps
        self.permanent_steps += [step for step in kept_steps if step not in self.permanent_steps and is_kept(step)]
        added = set(self._settings.checkpoints_at).difference(checkpoint.settings["checkpoints_at"])
        for step in sorted(step for step in added if step <= checkpoint.step):
            if step not in kept_steps:
                raise UsageError(
                    f"checkpoints_at names step {step}, which is past and has no checkpoint to keep. "
                    f"Leave it out, or name one of {list(kept_steps)}."
                )
            self.permanent_steps.append(step)

    def note_scores(self, step: int, scores: Scores) -> bool:
        """Returns whether any is a new best."""
        n_before = len(self._new_best)
        for label, curve in self._best_curves.items():
            sign = 1 if label == "highest" else -1
            holder = self.best.get(label)
            to_beat = sign * holder["value"] if holder and holder["metric"] == name_of(curve) else -math.inf
            if curve in scores and sign * scores[curve] > to_beat:
                self.best[label] = {"metric": name_of(curve), "value": scores[curve], "step": step}
                self._new_best.append(label)
        return len(self._new_best) > n_before

    def note_step(
        self, previous_step: int, step: int, ended_epoch: int | None, is_kept: bool, heeds_clock: bool
    ) -> None:
        settings = self._settings
        is_permanent = is_kept or any(previous_step < wanted <= step for wanted in settings.checkpoints_at)
        if is_permanent:
            self.permanent_steps.append(step)
        every_n = settings.save_every_n
        self.is_requested |= (
            is_permanent
            or ended_epoch == 1
            or bool(every_n and ended_epoch and ended_epoch % every_n == 0)
            or self._saves.has_ended(previous_step, step, heeds_clock)
        )
        self.is_snapshot_due |= self._snapshots.has_ended(previous_step, step, heeds_clock)

    def note_save(self, with_snapshot: bool) -> list[str]:
        """Returns the best checkpoints that this save replaces."""
        self.is_requested = False
        self._saves.restart_clock()
        if with_snapshot:
            self.is_snapshot_due = False
            self._snapshots.restart_clock()
        labels, self._new_best = list(dict.fromkeys(self._new_best)), []
        return labels
