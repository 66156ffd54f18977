"""Finds and reads checkpoints. Nothing here writes."""

import contextlib
import itertools
import logging
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from traxel.errors import UsageError
from traxel.secrets import redact_text
from traxel.settings.checks import PathLike, path_or_url
from traxel.trainer.checkpoints import history_log
from traxel.trainer.checkpoints.format.encoding import DamagedFileError, Record, checksum_of, decode
from traxel.trainer.checkpoints.format.validation import checked
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage, storage_at

logger = logging.getLogger(__name__)

_TO_THE_RUN = "../../"


class NoCheckpointError(UsageError):
    """The place holds no checkpoint, or none that is whole."""


def read_checkpoint(path: PathLike, *, with_side_files: bool = False) -> Record:
    """Reads a run's folder, a kept checkpoint's folder, or one `model.pkl`. Weights need no side file.

    With the side files, each segment that is damaged or missing is marked `is_lost`, and named in `lost_files`.
    """
    place = path_or_url("The checkpoint", path)
    if place.is_file():
        storage = storage_at(place.parent)
        return _with_logs(_read(storage, place.name, with_side_files), with_side_files)
    record = _read_first_whole(storage_at(place), with_side_files)
    if record is None:
        reason = f"it holds no {layout.RECORD}" if place.exists() else "it does not exist"
        below = [str(path.parent) for path in itertools.islice(place.glob(f"*/{layout.RECORD}"), 3)]
        such_as = f", such as {' or '.join(sorted(below))}" if below else ""
        raise NoCheckpointError(
            redact_text(f"There is no checkpoint at {place}: {reason}. Give the output_dir of a run{such_as}.")
        )
    return _with_logs(record, with_side_files)


def saved_settings(*places: PathLike | None) -> dict[str, Any] | None:
    """Returns the settings of the run that would go on from the first of these places to hold one.

    With them, an old run keeps its value of a setting whose default has changed.
    """
    record = saved_record(*places)
    return record["settings"] if record else None


def saved_record(*places: PathLike | None) -> Record | None:
    """Returns the checkpoint of the first of these places to hold a run that has trained."""
    for place in filter(None, places):
        with contextlib.suppress(UsageError, OSError):  # The trainer reports it when it opens the place.
            if not (record := read_checkpoint(place))["is_initial"]:
                return record
    return None


def read_latest(storage: Storage) -> Record | None:
    """Returns the checkpoint that a run should go on from, or None if it never saved one.

    A kept one may be ahead of `model.pkl`, after a kill between the two writes or a copy by hand. Going on
    from behind it would overwrite it.
    """
    record = _read_first_whole(storage, with_side_files=True)
    if record and not record["is_fallback"]:
        for name in _kept_records(storage, after=-1 if record["is_initial"] else record["step"]):
            with contextlib.suppress(DamagedFileError):
                ahead = _read(storage, name, with_side_files=True)
                logger.info(
                    "%s is ahead of %s (step %d), so the run goes on from it. To go back, use resume_from.",
                    *(storage.locate(name), layout.RECORD, record["step"]),
                )
                record = ahead | {"is_fallback": True}
                break
    return record and _with_logs(record, with_side_files=True)


def read_record(storage: Storage, name: str) -> Record:
    """Reads one file, and none that it names."""
    return checked(decode(_read_bytes(storage, name), storage.locate(name)), storage.locate(name))


def read_log(record: Record, name: str, first_row: int = 0) -> Iterator[tuple[int, NamedArrays]]:
    """Yields the whole pieces of a log that reach `first_row`, each with its own first row."""
    for segment in record["logs"].get(name, []):
        if segment["end"] > first_row and not segment.get("is_lost"):
            storage, folder = record["read_from"]
            yield segment["start"], _read_named(storage, folder, segment)["source"]


def find_damage(path: PathLike, checked: dict[str, str | None]) -> tuple[Record, list[str]]:
    """Returns a `model.pkl`, and what is wrong with the files that it names.

    Args:
      path: The file.
      checked: The problem of each file that was read already, or None. Calls that share it read a segment once.
    """
    place = path_or_url("The checkpoint", path)
    storage = storage_at(place.parent)
    record = read_record(storage, place.name)
    problems = []
    for entry in [*record["side_files"].values(), *itertools.chain(*record.get("logs", {}).values())]:
        key = posixpath.normpath(f"{storage.root}/{_path_of(storage, '', entry)}")
        if key not in checked:
            checked[key] = _problem_of(storage, "", entry)
        problems.append(checked[key])
    return record, list(filter(None, problems))


def _kept_records(storage: Storage, after: int = -1) -> Iterator[str]:
    """Yields the names of those later than a step, newest first."""
    steps = {f"{layout.kept_folder(step)}/{layout.RECORD}": step for step in layout.kept_steps(storage)}
    for folder in map(layout.kept_folder, layout.BEST_LABELS):
        if layout.RECORD in storage.list(folder):
            name = f"{folder}/{layout.RECORD}"
            steps[name] = 0  # If it is damaged, it is still named among the problems.
            with contextlib.suppress(DamagedFileError):
                steps[name] = read_record(storage, name)["step"]
    yield from sorted((name for name in steps if steps[name] > after), key=lambda name: -steps[name])


def _read_first_whole(storage: Storage, with_side_files: bool) -> Record | None:
    has_saved = layout.RECORD in storage.list("") or layout.SAVED_MARK in storage.list(layout.KEPT)
    if not has_saved and not any(_kept_records(storage)):
        return None
    problems: list[str] = []
    for name in itertools.chain([layout.RECORD], _kept_records(storage)):
        try:
            record = _read(storage, name, with_side_files)
        except DamagedFileError as error:
            problems.append(str(error))
            continue
        if problems:
            listed = "; ".join(dict.fromkeys(problems))
            logger.warning("%s. Falling back to %s (step %d).", listed, storage.locate(name), record["step"])
        return record | {"is_fallback": bool(problems)}
    listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
    raise NoCheckpointError(
        f"No checkpoint in {storage.locate('')} is whole, and nothing was changed:{listed}\n"
        "Restore the files from a backup, or start again in another output_dir. "
        f"If a {layout.RECORD} itself is whole, init_checkpoint carries its weights over."
    )


def _read(storage: Storage, name: str, with_side_files: bool) -> Record:
    record = read_record(storage, name)
    if with_side_files and record.get("is_snapshot"):
        raise UsageError(
            f"{storage.locate(name)} is a snapshot, which holds no optimizer, so no run can go on from it. "
            "Give it as init_checkpoint, with a new output_dir."
        )
    side_files, folder = record.pop("side_files"), posixpath.dirname(name)
    for section, side_file in side_files.items() if with_side_files else ():
        record[section] = _read_named(storage, folder, side_file)[section]
    return record | {"read_from": (storage, folder)}


def _with_logs(record: Record, with_side_files: bool) -> Record:
    """Completes the history. A lost segment costs its own rows, and not the checkpoint."""
    if record.get("is_snapshot"):
        return record
    record["lost_files"] = []
    for name, segments in record["logs"].items():
        for segment in segments if with_side_files or name == history_log.NAME else ():
            storage, folder = record["read_from"]
            if not segment.get("is_lost") and (problem := _problem_of(storage, folder, segment)):
                segment["is_lost"] = True
                record["lost_files"].append((name, segment, problem))
    record["logged_points"] = [rows for _, rows in read_log(record, history_log.NAME)]
    return record | {"history": history_log.whole_history(record, record["logged_points"])}


def _problem_of(storage: Storage, folder: str, entry: Mapping[str, Any]) -> str | None:
    try:
        _read_named(storage, folder, entry)
    except DamagedFileError as error:
        return str(error)
    return None


def _path_of(storage: Storage, folder: str, entry: Mapping[str, Any]) -> str:
    """Only a kept checkpoint may look above its own folder. Elsewhere, the record is a copy of one."""
    is_kept = (storage.root / folder).parent.name in (layout.KEPT, layout.SET_ASIDE)
    name = entry["name"] if is_kept else entry["name"].removeprefix(_TO_THE_RUN)
    return posixpath.normpath(posixpath.join(folder, name))


def _read_named(storage: Storage, folder: str, entry: Mapping[str, Any]) -> Record:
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
