"""A local folder as a place for checkpoints."""

import contextlib
import errno
import fcntl
import gc
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from traxel.errors import LockedError, UsageError
from traxel.trainer.storage.background import SaveError
from traxel.trainer.storage.lease import Lease

_CHUNK_SIZE = 2**23
_LOCK_NAME = ".lock"
_LEASE_NAME = ".lease"
_held_here: dict[Path, int] = {}  # The descriptor of each lock that this process holds.


class LocalStorage:
    """`setting` is what the user calls the folder, for messages."""

    def __init__(self, root: Path, setting: str = "output_dir") -> None:
        self._setting = setting
        self._shown_root = root
        self.root = root.resolve()  # An environment may change the working directory.
        self._locked_folder: os.stat_result | None = None
        self._lease: Lease | None = None

    def locate(self, name: str) -> str:
        return str(self._shown_root / name)

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def write(self, name: str, *parts: bytes) -> None:
        self._confirm_hold()
        path = self.root / name
        _make_folder(path.parent)
        partial = path.with_name(f".{path.name}.partial")
        try:
            partial.unlink(missing_ok=True)  # In a folder from elsewhere, it could be a link.
            with partial.open("xb") as file:
                for part in parts:
                    _write_past_the_cache(file, memoryview(part))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
        _sync_folder(path.parent)

    def create(self, name: str, data: bytes) -> None:
        with (self.root / name).open("xb") as file:
            file.write(data)

    def list(self, folder: str) -> list[str]:
        try:
            return sorted(child.name for child in (self.root / folder).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, name: str) -> None:
        self._confirm_hold()
        path = self.root / name
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)

    def lock(self) -> Callable[[], object]:
        if self.root in _held_here:
            gc.collect()  # The holder may be a trainer that nothing refers to any more.
        if self.root in _held_here:
            raise LockedError(f"Another trainer has {self._shown_root} open. Call its close() first.")
        try:
            _make_folder(self.root)
            _held_here[self.root] = self._take_lock_file()
        except OSError as error:
            reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(
                f"Cannot write to {self._setting} {self._shown_root}: {reason}. Choose a writable folder."
            ) from error
        self._locked_folder = self.root.stat()
        return weakref.finalize(self, _release, self.root, os.getpid(), self._lease)

    def _confirm_hold(self) -> None:
        """Writing on at a path that the run has left would make a second folder, and neither would be whole."""
        if self._locked_folder is None:
            return
        if not _is_at(self.root, self._locked_folder):
            raise SaveError(
                f"{self._shown_root} was moved or deleted while the run was training, so nothing more is saved. "
                f"If it was moved, give its new place as {self._setting}, and the run goes on from its last save."
            )
        if self._lease:
            self._lease.confirm()
        elif self.root in _held_here and not _is_at(self.root / _LOCK_NAME, os.fstat(_held_here[self.root])):
            old, _held_here[self.root] = _held_here[self.root], self._take_lock_file()
            os.close(old)

    def _take_lock_file(self) -> int:
        """The lock ends with its process, however that ends. A file system without locks gets a lease."""
        path = self.root / _LOCK_NAME
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            with contextlib.ExitStack() as unless_taken:
                unless_taken.callback(os.close, descriptor)
                # A lease that is there may be that of a machine on which locks fail.
                if not self._flock(descriptor) or (self.root / _LEASE_NAME).exists():
                    self._lease = Lease(LocalStorage(self._shown_root, self._setting), _LEASE_NAME)
                # The last holder removes the file on leaving, and may have done so since it was opened.
                if self._lease or _is_at(path, os.fstat(descriptor)):
                    unless_taken.pop_all()
                    return descriptor

    def _flock(self, descriptor: int) -> bool:
        """Returns whether the file system can lock."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise LockedError(
                    f"Another process is training in {self._shown_root}. Stop it, or choose another {self._setting}."
                ) from None
            return False
        return True


def _write_past_the_cache(file: BinaryIO, data: memoryview) -> None:
    """Linux then starts on each chunk at once and reuses its pages, which nearly halves the time of a large file."""
    for start in range(0, len(data), _CHUNK_SIZE):
        if file.write(data[start : start + _CHUNK_SIZE]) == _CHUNK_SIZE and sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _is_at(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except FileNotFoundError:
        return False


def _release(root: Path, owner: int, lease: Lease | None) -> None:
    if os.getpid() == owner:
        descriptor = _held_here.pop(root)
        with contextlib.suppress(OSError):
            if _is_at(root / _LOCK_NAME, os.fstat(descriptor)):
                (root / _LOCK_NAME).unlink()
        if lease:
            lease.release()
        os.close(descriptor)


def _let_go_in_child() -> None:
    """A forked child, such as a vector environment's worker, would keep a dead trainer's lock alive."""
    while _held_here:
        os.close(_held_here.popitem()[1])


os.register_at_fork(after_in_child=_let_go_in_child)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
