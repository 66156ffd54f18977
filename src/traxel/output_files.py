"""Files that the user asks for by name: each appears whole, or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from traxel.errors import RunError, UsageError

_FILES_OF_A_RUN = ("model.pkl", "config.gin", "group.json", "study.json", "best.json")


@contextlib.contextmanager
def replacing(path: Path, folder_entries: Sequence[str] | None = None, *, overwrite: bool) -> Iterator[Path]:
    """Yields a path to write to, and moves what is there to `path` if the block succeeds.

    Args:
      path: Its folder is made if need be.
      folder_entries: For a result that is a folder, patterns for the files that it holds, of which the first
        is always there. A folder that lacks that one, or holds any other, is not replaced.
      overwrite: Whether an earlier result of that name may be replaced.
    """
    target = Path(os.path.realpath(path))
    try:
        check_replaceable(path, folder_entries, overwrite=overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"Cannot write {path}: {reason}. Choose a writable place.") from error
    try:
        yield (written := scratch / path.name)
        check_replaceable(path, folder_entries, overwrite=overwrite)  # Another process may have been quicker.
        if target.is_dir():
            target.rename(scratch / f"{path.name}.old")
        written.replace(target)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(f"Could not write {path}: {error.strerror}. Make room, then try again.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def check_suffix(name: str, path: Path, suffixes: Collection[str]) -> str:
    """Returns the suffix in lower case."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{name} must end in {' or '.join(suffixes)}, but is {str(path)!r}.")
    return path.suffix.lower()


def check_replaceable(path: Path, folder_entries: Sequence[str] | None = None, *, overwrite: bool) -> None:
    """Refuses what `replacing` would, for a caller that has long work to do first."""
    if not isinstance(overwrite, bool):
        raise UsageError(f"overwrite must be True or False, but is {overwrite!r}.")
    if path.name in (*_FILES_OF_A_RUN, "", ".."):
        raise UsageError(f"{path} is the name of a run's own file or folder. Choose another.")
    if not path.exists():
        return
    if folder_entries is None and not path.is_file():
        raise UsageError(f"{path} exists and is not a file. Give the name of a file.")
    if folder_entries is not None and not (path.is_dir() and _is_empty_or_like(path, folder_entries)):
        raise UsageError(f"{path} exists, and is not an earlier result of this kind. Give the name of a new folder.")
    if not overwrite and (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
        raise UsageError(
            f"{path} exists already. Choose another name, or replace it with --overwrite, in Python overwrite=True."
        )


def _is_empty_or_like(folder: Path, patterns: Sequence[str]) -> bool:
    ours = {file for pattern in patterns for file in folder.glob(pattern)}
    has_only_ours = all(file in ours or file.is_dir() for file in folder.rglob("*"))
    return has_only_ours and ((folder / patterns[0]).exists() or not any(folder.iterdir()))
