"""The few things that checkpoints need from a place to keep files, and a local folder that does them."""

import contextlib
import errno
import fcntl
import gc
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from traxel.errors import UsageError
from traxel.trainer import hosts
from traxel.trainer.checkpoints.remote import RemoteStorage
from traxel.urls import is_remote

logger = logging.getLogger(__name__)

_LOCK_NAME = ".lock"
_held_here: dict[Path, int] = {}  # The descriptor of each lock that this process holds.


class Storage(Protocol):
    """Names are relative and use forward slashes."""

    def locate(self, name: str) -> str:
        """Returns the name as a user should see it."""

    def read(self, name: str) -> bytes:
        """Raises `FileNotFoundError` if there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """Replaces the file whole or not at all, and returns once the new one would survive a power cut."""

    def list(self, folder: str) -> list[str]:
        """Returns the names directly inside a folder; none if it is absent."""

    def delete(self, name: str) -> None:
        """Removes a file, or an empty folder."""

    def lock(self) -> Callable[[], object]:
        """Keeps other writers out until the returned function is called or the process dies."""


def storage_at(root: Path, setting: str = "output_dir") -> Storage:
    return RemoteStorage(root, setting) if is_remote(root) else LocalStorage(root, setting)


def writable_by_chief(root: Path, setting: str = "output_dir") -> Storage:
    return storage_at(root, setting) if hosts.is_chief() else _ReadOnlyStorage(storage_at(root, setting))


class _ReadOnlyStorage:
    """What a host other than the chief has. It takes every step of a save with the others, and writes nothing."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def locate(self, name: str) -> str:
        return self._storage.locate(name)

    def read(self, name: str) -> bytes:
        return self._storage.read(name)

    def list(self, folder: str) -> list[str]:
        return self._storage.list(folder)

    def write(self, name: str, data: bytes) -> None:
        pass

    def delete(self, name: str) -> None:
        pass

    def lock(self) -> Callable[[], object]:
        return lambda: None


class LocalStorage:
    """`setting` is what the user calls the folder, for messages."""

    def __init__(self, root: Path, setting: str = "output_dir") -> None:
        self._setting = setting
        self._shown_root = root
        self._root = root.resolve()  # An environment may change the working directory.

    def locate(self, name: str) -> str:
        return str(self._shown_root / name)

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        path = self._root / name
        _make_folder(path.parent)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
        _sync_folder(path.parent)

    def list(self, folder: str) -> list[str]:
        try:
            return sorted(child.name for child in (self._root / folder).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, name: str) -> None:
        path = self._root / name
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)

    def lock(self) -> Callable[[], object]:
        if self._root in _held_here:
            gc.collect()  # The holder may be a trainer that nothing refers to any more.
        if self._root in _held_here:
            raise UsageError(f"Another trainer has {self._shown_root} open. Call its close() first.")
        try:
            _make_folder(self._root)
            descriptor = self._take_lock_file()
        except OSError as error:
            reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(
                f"Cannot write to {self._setting} {self._shown_root}: {reason}. Choose a writable folder."
            ) from error
        _held_here[self._root] = descriptor
        return weakref.finalize(self, _release, self._root, os.getpid())

    def _take_lock_file(self) -> int:
        """The lock ends with its process, however that ends."""
        path = self._root / _LOCK_NAME
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(descriptor)
                    raise UsageError(
                        f"Another process is training in {self._shown_root}. Stop it, "
                        f"or choose another {self._setting}."
                    ) from None
                logger.warning("%s cannot be locked (%s): start only one run in it.", path, error.strerror)
            # The last holder removes the file on leaving, and may have done so since it was opened.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), os.fstat(descriptor)):
                    return descriptor
            os.close(descriptor)


def _release(root: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            (root / _LOCK_NAME).unlink()
        os.close(_held_here.pop(root))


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
