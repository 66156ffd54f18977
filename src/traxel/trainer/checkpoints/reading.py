"""Finds and reads checkpoints. Nothing here writes."""

import contextlib
import itertools
import logging
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from traxel.errors import UsageError
from traxel.secrets import redact_text
from traxel.settings.checks import PathLike, path_or_url
from traxel.trainer.checkpoints import history_log
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint, Segment, SideFile
from traxel.trainer.checkpoints.format.encoding import DamagedFileError, checksum_of, decode
from traxel.trainer.checkpoints.format.migrations import migrated
from traxel.trainer.checkpoints.format.validation import checked
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage, storage_at

logger = logging.getLogger(__name__)

_TO_THE_RUN = "../../"


class NoCheckpointError(UsageError):
    """The place holds no checkpoint, or none that is whole."""


def read_checkpoint(path: PathLike, *, with_side_files: bool = False) -> Checkpoint:
    """Reads a run's folder, a kept checkpoint's folder, or one `model.pkl`. Weights need no side file.

    With the side files, each segment that is damaged or missing is marked `is_lost`, and named in `reading.lost_files`.
    """
    place = path_or_url("The checkpoint", path)
    if place.is_file():
        storage = storage_at(place.parent)
        return _with_logs(_read(storage, place.name, with_side_files), with_side_files)
    checkpoint = _read_first_whole(storage_at(place), with_side_files)
    if checkpoint is None:
        reason = f"it holds no {layout.RECORD}" if place.exists() else "it does not exist"
        below = [str(path.parent) for path in itertools.islice(place.glob(f"*/{layout.RECORD}"), 3)]
        such_as = f", such as {' or '.join(sorted(below))}" if below else ""
        raise NoCheckpointError(
            redact_text(f"There is no checkpoint at {place}: {reason}. Give the output_dir of a run{such_as}.")
        )
    return _with_logs(checkpoint, with_side_files)


def saved_settings(*places: PathLike | None) -> dict[str, Any] | None:
    """Returns the settings of the run that would go on from the first of these places to hold one.

    With them, an old run keeps its value of a setting whose default has changed.
    """
    checkpoint = saved_checkpoint(*places)
    return checkpoint.settings if checkpoint else None


def saved_checkpoint(*places: PathLike | None) -> Checkpoint | None:
    """Returns the checkpoint of the first of these places to hold a run that has trained."""
    for place in filter(None, places):
        with contextlib.suppress(UsageError, OSError):  # The trainer reports it when it opens the place.
            if not (checkpoint := read_checkpoint(place)).is_initial:
                return checkpoint
    return None


def read_latest(storage: Storage) -> Checkpoint | None:
    """Returns the checkpoint that a run should go on from, or None if it never saved one.

    A kept one may be ahead of `model.pkl`, after a kill between the two writes or a copy by hand. Going on
    from behind it would overwrite it.
    """
    checkpoint = _read_first_whole(storage, with_side_files=True)
    if checkpoint and not checkpoint.reading.is_fallback:
        for name in _kept_records(storage, after=-1 if checkpoint.is_initial else checkpoint.step):
            with contextlib.suppress(DamagedFileError):
                ahead = _read(storage, name, with_side_files=True)
                logger.info(
                    "%s is ahead of %s (step %d), so the run goes on from it. To go back, use resume_from.",
                    *(storage.locate(name), layout.RECORD, checkpoint.step),
                )
                checkpoint = ahead.with_reading(is_fallback=True)
                break
    return checkpoint and _with_logs(checkpoint, with_side_files=True)


def read_file(storage: Storage, name: str) -> Checkpoint:
    """Reads one file, and none that it names."""
    checkpoint = checked(decode(_read_bytes(storage, name), storage.locate(name)), storage.locate(name))
    return checkpoint.with_reading(storage=storage, folder=posixpath.dirname(name))


def read_log(checkpoint: Checkpoint, name: str) -> Iterator[tuple[int, NamedArrays]]:
    """Yields the whole pieces of a log, each with its first row."""
    return read_segments(*_place_of(checkpoint), checkpoint.logs.get(name, []))


def read_segments(storage: Storage, folder: str, segments: Iterable[Segment]) -> Iterator[tuple[int, NamedArrays]]:
    for segment in segments:
        if not segment.get("is_lost"):
            yield segment["start"], _read_named(storage, folder, segment)["source"]


def find_damage(path: PathLike, checked: dict[str, str | None]) -> tuple[Checkpoint, list[str]]:
    """Returns a `model.pkl`, and what is wrong with the files that it names.

    Args:
      path: The file.
      checked: The problem of each file that was read already, or None. Calls that share it read a segment once.
    """
    place = path_or_url("The checkpoint", path)
    storage = storage_at(place.parent)
    checkpoint = read_file(storage, place.name)
    problems = []
    for entry in [*checkpoint.side_files.values(), *itertools.chain(*checkpoint.logs.values())]:
        key = posixpath.normpath(f"{storage.root}/{_path_of(storage, '', entry)}")
        if key not in checked:
            checked[key] = _problem_of(storage, "", entry)
        problems.append(checked[key])
    return checkpoint, list(filter(None, problems))


def _kept_records(storage: Storage, after: int = -1) -> Iterator[str]:
    """Yields the names of those later than a step, newest first."""
    steps = {f"{layout.kept_folder(step)}/{layout.RECORD}": step for step in layout.kept_steps(storage)}
    for folder in map(layout.kept_folder, layout.BEST_LABELS):
        if layout.RECORD in storage.list(folder):
            name = f"{folder}/{layout.RECORD}"
            steps[name] = 0  # If it is damaged, it is still named among the problems.
            with contextlib.suppress(DamagedFileError):
                steps[name] = read_file(storage, name).step
    yield from sorted((name for name in steps if steps[name] > after), key=lambda name: -steps[name])


def _read_first_whole(storage: Storage, with_side_files: bool) -> Checkpoint | None:
    has_saved = layout.RECORD in storage.list("") or layout.SAVED_MARK in storage.list(layout.KEPT)
    if not has_saved and not any(_kept_records(storage)):
        return None
    problems: list[str] = []
    for name in itertools.chain([layout.RECORD], _kept_records(storage)):
        try:
            checkpoint = _read(storage, name, with_side_files)
        except DamagedFileError as error:
            problems.append(str(error))
            continue
        if problems:
            listed = "; ".join(dict.fromkeys(problems))
            logger.warning("%s. Falling back to %s (step %d).", listed, storage.locate(name), checkpoint.step)
        return checkpoint.with_reading(is_fallback=bool(problems))
    listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
    raise NoCheckpointError(
        f"No checkpoint in {storage.locate('')} is whole, and nothing was changed:{listed}\n"
        "Restore the files from a backup, or start again in another output_dir. "
        f"If a {layout.RECORD} itself is whole, init_checkpoint carries its weights over."
    )


def _read(storage: Storage, name: str, with_side_files: bool) -> Checkpoint:
    checkpoint = read_file(storage, name)
    if with_side_files and checkpoint.is_snapshot:
        raise UsageError(
            f"{storage.locate(name)} is a snapshot, which holds no optimizer, so no run can go on from it. "
            "Give it as init_checkpoint, with a new output_dir."
        )
    side_files = checkpoint.side_files if with_side_files else {}
    sections = {section: _read_named(*_place_of(checkpoint), file)[section] for section, file in side_files.items()}
    checkpoint = checkpoint.replace(**sections, side_files={})
    return migrated(checkpoint) if with_side_files else checkpoint


def _with_logs(checkpoint: Checkpoint, with_side_files: bool) -> Checkpoint:
    """Completes the history. A lost segment costs its own rows, and not the checkpoint."""
    lost_files = []
    for name, segments in checkpoint.logs.items():
        for segment in segments if with_side_files or name == history_log.NAME else ():
            if not segment.get("is_lost") and (problem := _problem_of(*_place_of(checkpoint), segment)):
                segment["is_lost"] = True
                lost_files.append((name, segment, problem))
    points = [rows for _, rows in read_log(checkpoint, history_log.NAME)]
    whole = checkpoint.replace(history=history_log.whole_history(checkpoint, points))
    return whole.with_reading(lost_files=lost_files, logged_points=points)


def _place_of(checkpoint: Checkpoint) -> tuple[Storage, str]:
    assert checkpoint.reading.storage
    return checkpoint.reading.storage, checkpoint.reading.folder


def _problem_of(storage: Storage, folder: str, entry: SideFile) -> str | None:
    try:
        _read_named(storage, folder, entry)
    except DamagedFileError as error:
        return str(error)
    return None


def _path_of(storage: Storage, folder: str, entry: SideFile) -> str:
    """Only a kept checkpoint may look above its own folder. Elsewhere, the record is a copy of one."""
    is_kept = (storage.root / folder).parent.name in (layout.KEPT, layout.SET_ASIDE)
    name = entry["name"] if is_kept else entry["name"].removeprefix(_TO_THE_RUN)
    return posixpath.normpath(posixpath.join(folder, name))


def _read_named(storage: Storage, folder: str, entry: SideFile) -> dict[str, Any]:
    name = _path_of(storage, folder, entry)
    data = _read_bytes(storage, name)
    if checksum_of(data) != entry["sha256"]:
        raise DamagedFileError(f"{storage.locate(name)} is damaged: its checksum is wrong")
    return decode(data, storage.locate(name))


def _read_bytes(storage: Storage, name: str) -> bytes:
    try:
        return storage.read(name)
    except FileNotFoundError:
        raise DamagedFileError(f"{storage.locate(name)} is missing") from None
    except OSError as error:
        # Falling back would throw away a checkpoint that may be whole.
        raise UsageError(f"Cannot read {storage.locate(name)}: {error.strerror}.") from error
