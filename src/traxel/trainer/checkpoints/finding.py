"""Picks the weights that a user asks for among a run's checkpoints and snapshots. Nothing here writes."""

import logging
from pathlib import Path

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.format.encoding import DamagedFileError
from traxel.trainer.checkpoints.format.trax_files import holds_trax_checkpoint
from traxel.trainer.checkpoints.reading import NoCheckpointError, read_checkpoint
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import storage_at
from traxel.trainer.tracking.curves import evaluated_curves, main_curve, name_of
from traxel.trainer.tracking.history import History

logger = logging.getLogger(__name__)

_STEP_NAMES = ("latest", "best", *layout.BEST_LABELS)
_MAX_STEPS_LISTED = 20


def find_weights(path: PathLike, step: int | str = "latest") -> Checkpoint:
    """Reads a run's folder, a folder of snapshots, one snapshot or kept checkpoint, or a `model.pkl`."""
    place = checks.path_or_url("The run", path)
    wanted = checks.one_of(_STEP_NAMES)("step", step) if isinstance(step, str) else checks.check_natural("step", step)
    if holds_trax_checkpoint(place):
        raise UsageError(f"{place} looks like Trax's. Open it with traxel.load_trax_checkpoint(path, model).")
    try:
        latest = _read_latest(place)
        if wanted in ("latest", latest.step):
            return latest
        return _read_best(place, latest, wanted) if isinstance(wanted, str) else _read_step(place, latest, wanted)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or place}: {error.strerror}.") from error


def stored_copies(place: Path, latest: Checkpoint | None) -> list[tuple[int, Path]]:
    """Returns the step and the folder of each kept checkpoint, then of each snapshot."""
    best = latest.best_checkpoints if latest else {}
    copies = _numbered(place / layout.KEPT) + [
        (best[label]["step"], place / layout.kept_folder(label)) for label in best
    ]
    snapshot_dirs = [place / layout.SNAPSHOTS]
    if latest is None or latest.is_snapshot:
        snapshot_dirs.append(place)
    elif latest.snapshot_dir != layout.SNAPSHOTS:
        snapshot_dirs.append(place / latest.snapshot_dir)
    return [copy for copy in copies if copy[1].is_dir()] + [copy for path in snapshot_dirs for copy in _numbered(path)]


def _numbered(parent: Path) -> list[tuple[int, Path]]:
    return [(step, parent / str(step)) for step in layout.kept_steps(storage_at(parent), "")]


def _read_latest(place: Path) -> Checkpoint:
    try:
        latest = read_checkpoint(place)
    except NoCheckpointError:
        for _, folder in sorted(stored_copies(place, None), reverse=True):
            # A folder of runs that are named by their seeds is no folder of snapshots.
            if (checkpoint := _read_if_whole(folder)) and checkpoint.is_snapshot:
                if folder.parent != place:
                    logger.warning("%s has no whole checkpoint, so its snapshot %s stands in.", place, folder)
                return checkpoint
        raise
    # A run that went on without checkpoints has later snapshots.
    is_run = latest.is_initial or (not latest.is_snapshot and (place / layout.KEPT).is_dir())
    own = stored_copies(place, latest) if is_run else []
    for step, folder in sorted(own, reverse=True):
        if (
            step > latest.step
            and (checkpoint := _read_if_whole(folder))
            and not checkpoint.settings["should_save_checkpoints"]
        ):
            return checkpoint
    return latest


def _read_if_whole(folder: Path) -> Checkpoint | None:
    """A run that is training may have deleted it since it was listed."""
    try:
        return read_checkpoint(folder / layout.RECORD)
    except (DamagedFileError, NoCheckpointError) as error:
        if (folder / layout.RECORD).exists():
            logger.warning("%s.", error)
        return None


def _read_step(place: Path, latest: Checkpoint, step: int) -> Checkpoint:
    copies, best = stored_copies(place, latest), place / layout.kept_folder(layout.BEST_WEIGHTS)
    if step not in dict(copies) and (checkpoint := _read_if_whole(best)):
        copies.append((checkpoint.step, best))
    for folder in [folder for stored, folder in copies if stored == step]:
        if (checkpoint := _read_if_whole(folder)) and checkpoint.step == step:
            return checkpoint
    steps = sorted({latest.step, *(stored for stored, _ in copies)} - {step})
    listed = ", ".join(map(str, ["...", *steps[-_MAX_STEPS_LISTED:]] if len(steps) > _MAX_STEPS_LISTED else steps))
    raise UsageError(f"{place} has no whole checkpoint or snapshot of step {step}. Choose among these: {listed}.")


def _read_best(place: Path, latest: Checkpoint, label: str) -> Checkpoint:
    if not (place / layout.KEPT).is_dir() or latest.is_snapshot:
        raise UsageError(f"{place} is not the folder of a run with checkpoints, so it has no {label}. Leave step out.")
    labels = [kept for kept in latest.best_checkpoints if label in ("best", kept)]
    if len(labels) > 1:
        raise UsageError(f"{place} keeps two best checkpoints. Give 'highest' or 'lowest' as the step.")
    if labels:
        return _read_if_whole(place / layout.kept_folder(labels[0])) or _read_step(
            place, latest, latest.best_checkpoints[labels[0]]["step"]
        )
    if label != "best":
        raise UsageError(f"{place} was trained without checkpoint_{label}. Give 'best' as the step.")
    return _read_best_stored(place, latest)


def _read_best_stored(place: Path, latest: Checkpoint) -> Checkpoint:
    """The best among the run's best weights and the steps that were both evaluated and kept. Of equals, the latest."""
    history = History.from_dict(latest.history)
    curve, is_high = main_curve(evaluated_curves(history)) or (("", ""), True)
    sign, stored = 1 if is_high else -1, {latest.step, *(step for step, _ in stored_copies(place, latest))}
    since = latest.last_data_change()
    ranked = sorted(((sign * value, step) for step, value in history.get(*curve) if step > since), reverse=True)
    best = next((point for point in ranked if point[1] in stored), None)
    kept = _read_if_whole(place / layout.kept_folder(layout.BEST_WEIGHTS))
    if (
        kept
        and kept.best
        and kept.best["metric"] == name_of(curve)
        and kept.step > since
        and (not best or sign * kept.best["value"] > best[0])
    ):
        checkpoint, best = kept, (sign * kept.best["value"], kept.step)
    elif best is None:
        raise UsageError(
            f"No step that {place} keeps has an evaluation return or loss, so none is the best. Leave step out."
        )
    else:
        checkpoint = latest if best[1] == latest.step else _read_step(place, latest, best[1])
    if ranked and ranked[0][0] > best[0]:
        logger.warning(
            "Step %d is the best that is left, with %s %.4g. The weights of step %d, which had %.4g, are gone.",
            *(best[1], name_of(curve), sign * best[0], ranked[0][1], sign * ranked[0][0]),
        )
    return checkpoint
