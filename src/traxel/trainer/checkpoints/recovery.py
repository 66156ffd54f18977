"""Sets aside what is whole and lies ahead of where a run goes on, before training can overwrite it."""

import contextlib
import logging

from traxel.trainer.checkpoints.format.encoding import DamagedFileError, checksum_of, decode
from traxel.trainer.distributed import hosts
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage
from traxel.trainer.storage.background import failed_save

logger = logging.getLogger(__name__)


def set_aside_checkpoints(run: Storage, step: int) -> None:
    """Their weights load, though a lost side file keeps a run from going on from them."""
    if not hosts.is_chief():
        return
    labels: list[int | str] = [*(n for n in layout.numbered_folders(run) if n > step), *layout.BEST_LABELS]
    moved_steps = [_move(run, layout.kept_folder(label), run, step) for label in labels]
    if (latest := _whole_record(run, layout.RECORD)) and latest[0] > step and latest[0] not in moved_steps:
        _copy({layout.RECORD: latest[1]}, latest[0], run, run.locate(layout.RECORD))


def set_aside_snapshots(snapshots: Storage, run: Storage, step: int) -> None:
    for later in layout.numbered_folders(snapshots, "") if hosts.is_chief() else ():
        if later > step:
            _move(snapshots, str(later), run, step)


def set_aside_best_weights(run: Storage) -> None:
    if hosts.is_chief():
        _move(run, layout.kept_folder(layout.BEST_WEIGHTS), run, after=-1)


def _move(storage: Storage, folder: str, run: Storage, after: int) -> int | None:
    """Returns the step of what it moved. The copy is whole before the original goes."""
    record = _whole_record(storage, f"{folder}/{layout.RECORD}")
    if record is None or record[0] <= after:
        return None
    side_files = [name for name in layout.own_files(storage, folder) if name != layout.RECORD]
    try:
        files = {name: storage.read(f"{folder}/{name}") for name in side_files} | {layout.RECORD: record[1]}
        _copy(files, record[0], run, storage.locate(folder))
        layout.clear(storage, folder)
    except OSError as error:
        raise failed_save(record[0], run.locate(""), error) from error
    return record[0]


def _copy(files: dict[str, bytes], step: int, run: Storage, origin: str) -> None:
    folder = f"{layout.SET_ASIDE}/{step}-{checksum_of(files[layout.RECORD])[:8]}"
    try:
        for name, data in files.items():
            run.write(f"{folder}/{name}", data)
    except OSError as error:
        raise failed_save(step, run.locate(""), error) from error
    logger.warning("%s would be overwritten as the run goes on, so it is kept as %s.", origin, run.locate(folder))


def _whole_record(storage: Storage, name: str) -> tuple[int, bytes] | None:
    with contextlib.suppress(FileNotFoundError, DamagedFileError):
        data = storage.read(name)
        return decode(data, storage.locate(name))["step"], data
    return None
