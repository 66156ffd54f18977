"""Decides when a save is due, and remembers which checkpoints must stay."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from traxel.errors import UsageError, suggest
from traxel.trainer.settings import SaveSettings

logger = logging.getLogger(__name__)


def resolve_best_tags(settings: SaveSettings, eval_tags: Sequence[str]) -> dict[str, str]:
    """Returns the whole tag for each of "highest" and "lowest" that is set. Its first part is optional."""
    by_name = {tag.partition("/")[2]: tag for tag in eval_tags} | {tag: tag for tag in eval_tags}
    asked = {"highest": settings.checkpoint_highest, "lowest": settings.checkpoint_lowest}
    for label, name in asked.items():
        if name is not None and str(name) not in by_name:
            raise UsageError(
                f"checkpoint_{label} is {name!r}, but this run evaluates {', '.join(eval_tags) or 'nothing'}."
                f"{suggest(str(name), by_name)}"
            )
    return {label: by_name[name] for label, name in asked.items() if name is not None}


class SavePlan:
    """The clock may choose where to save, so only `permanent_steps` and `best` are part of the state."""

    def __init__(self, settings: SaveSettings, best_tags: Mapping[str, str], record: Mapping[str, Any] | None) -> None:
        self._settings = settings
        self._best_tags = best_tags
        self._last_save_time = time.monotonic()
        self.permanent_steps: list[int] = list(record["permanent_steps"]) if record else []
        self.best: dict[str, dict[str, Any]] = dict(record["best"]) if record else {}
        # After a fallback the step is saved again, since its first save may not have reached every folder.
        redone_step = record["step"] if record and record.get("is_fallback") else None
        self._new_best = [label for label, best in self.best.items() if best["step"] == redone_step]

    def pin_past_steps(self, record: Mapping[str, Any], kept_steps: Sequence[int]) -> None:
        """Handles steps that were added to `checkpoints_at` after the run had passed them."""
        added = set(self._settings.checkpoints_at).difference(record["settings"]["checkpoints_at"])
        for step in sorted(step for step in added if step <= record["step"]):
            if step in kept_steps:
                self.permanent_steps.append(step)
            else:
                logger.warning("checkpoints_at names step %d, which is past and not among %s.", step, kept_steps)

    def note_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        for label, tag in self._best_tags.items():
            sign = 1 if label == "highest" else -1
            holder = self.best.get(label)
            to_beat = sign * holder["value"] if holder and holder["metric"] == tag else -math.inf
            if sign * metrics[tag] > to_beat:
                self.best[label] = {"metric": tag, "value": metrics[tag], "step": step}
                self._new_best.append(label)

    def note_progress(self, previous_step: int, step: int, ended_epoch: int | None) -> bool:
        """Returns whether the counters call for a save here."""
        settings = self._settings
        is_permanent = any(previous_step < wanted <= step for wanted in settings.checkpoints_at)
        if is_permanent:
            self.permanent_steps.append(step)
        every_n, every_steps = settings.save_every_n, settings.save_every_steps
        return (
            is_permanent
            or self.has_new_best
            or ended_epoch == 1
            or bool(every_n and ended_epoch and ended_epoch % every_n == 0)
            or bool(every_steps and previous_step // every_steps < step // every_steps)
        )

    @property
    def has_new_best(self) -> bool:
        return bool(self._new_best)

    def is_time_up(self) -> bool:
        period = self._settings.save_every_seconds
        return period is not None and time.monotonic() - self._last_save_time >= period

    def note_save(self) -> list[str]:
        """Returns the best checkpoints that this save replaces."""
        self._last_save_time = time.monotonic()
        labels, self._new_best = self._new_best, []
        return labels
