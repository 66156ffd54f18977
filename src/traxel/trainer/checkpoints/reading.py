"""Finds and reads checkpoints. Nothing here writes."""

import contextlib
import itertools
import logging
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from traxel.errors import UsageError
from traxel.settings.checks import PathLike, path_or_url
from traxel.trainer.checkpoints import layout
from traxel.trainer.checkpoints.encoding import DamagedFileError, Record, checksum_of, decode
from traxel.trainer.checkpoints.storage import Storage, storage_at
from traxel.trainer.named_arrays import NamedArrays

logger = logging.getLogger(__name__)


class NoCheckpointError(UsageError):
    """The place holds no checkpoint, or none that is whole."""


def read_checkpoint(path: PathLike, *, with_side_files: bool = False) -> Record:
    """Reads a run's folder, a kept checkpoint's folder, or one `model.pkl`. Weights need no side file."""
    place = path_or_url("The checkpoint", path)
    if place.is_file():
        return _read(storage_at(place.parent), place.name, with_side_files)
    record = _read_first_whole(storage_at(place), with_side_files)
    if record is None:
        reason = f"it holds no {layout.RECORD}" if place.exists() else "it does not exist"
        below = [str(path.parent) for path in itertools.islice(place.glob(f"*/{layout.RECORD}"), 3)]
        such_as = f", such as {' or '.join(sorted(below))}" if below else ""
        raise NoCheckpointError(f"There is no checkpoint at {place}: {reason}. Give the output_dir of a run{such_as}.")
    return record


def saved_settings(*places: PathLike | None) -> dict[str, Any] | None:
    """Returns the settings of the run that would go on from the first of these places to hold one.

    With them, an old run keeps its value of a setting whose default has changed.
    """
    for place in filter(None, places):
        with contextlib.suppress(UsageError, OSError):  # The trainer reports it when it opens the place.
            if not (record := read_checkpoint(place)).get("is_initial"):
                return record["settings"]
    return None


def read_latest(storage: Storage) -> Record | None:
    """Returns the checkpoint that a run should go on from, or None if it never saved one.

    A kept one may be ahead of `model.pkl`, after a kill between the two writes or a copy by hand. Going on
    from behind it would overwrite it.
    """
    record = _read_first_whole(storage, with_side_files=True)
    if record is None or record["is_fallback"]:
        return record
    for step in reversed([step for step in layout.kept_steps(storage) if step > record["step"]]):
        name = f"{layout.kept_folder(step)}/{layout.RECORD}"
        with contextlib.suppress(DamagedFileError):
            ahead = _read(storage, name, with_side_files=True)
            logger.warning(
                "%s is ahead of %s (step %d), so the run goes on from it. To go back, use resume_from.",
                *(storage.locate(name), layout.RECORD, record["step"]),
            )
            return ahead | {"is_fallback": True}
    return record


def _read_first_whole(storage: Storage, with_side_files: bool) -> Record | None:
    labels: list[int | str] = [*reversed(layout.kept_steps(storage)), *layout.BEST_LABELS]
    folders = map(layout.kept_folder, labels)
    kept = [f"{folder}/{layout.RECORD}" for folder in folders if layout.RECORD in storage.list(folder)]
    if not kept and layout.RECORD not in storage.list("") and layout.SAVED_MARK not in storage.list(layout.KEPT):
        return None
    problems: list[str] = []
    for name in [layout.RECORD, *kept]:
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
    record = decode(_read_bytes(storage, name), storage.locate(name))
    if with_side_files and record.get("is_snapshot"):
        raise UsageError(
            f"{storage.locate(name)} is a snapshot, which holds no optimizer, so no run can go on from it. "
            "Give it as init_checkpoint, with a new output_dir."
        )
    side_files, folder = record.pop("side_files"), posixpath.dirname(name)
    if with_side_files:
        for section, side_file in side_files.items():
            record[section] = _read_named(storage, folder, side_file)[section]
        for segment in itertools.chain(*record["logs"].values()):
            _read_named(storage, folder, segment)
        record["read_from"] = storage, folder
    return record


def read_log(record: Record, name: str, first_row: int = 0) -> Iterator[tuple[int, NamedArrays]]:
    """Yields the pieces of a log that reach `first_row`, each with its own first row. It needs the side files."""
    storage, folder = record["read_from"]
    for segment in record["logs"].get(name, []):
        if segment["end"] > first_row:
            yield segment["start"], _read_named(storage, folder, segment)["source"]


def _read_named(storage: Storage, folder: str, entry: Mapping[str, Any]) -> Record:
    name = posixpath.normpath(posixpath.join(folder, entry["name"]))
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
