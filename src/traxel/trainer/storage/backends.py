"""The few things that checkpoints need from a place to keep files."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from traxel.trainer.distributed import hosts
from traxel.trainer.storage.local import LocalStorage
from traxel.trainer.storage.remote import RemoteStorage
from traxel.urls import is_remote


class Storage(Protocol):
    """Names are relative and use forward slashes."""

    root: Path

    def locate(self, name: str) -> str:
        """Returns the name as a user should see it."""

    def read(self, name: str) -> bytes:
        """Raises `FileNotFoundError` if there is no such file."""

    def write(self, name: str, *parts: bytes) -> None:
        """Replaces the file whole or not at all, and returns once the new one would survive a power cut."""

    def list(self, folder: str) -> list[str]:
        """Returns the names directly inside a folder; none if it is absent."""

    def delete(self, name: str) -> None:
        """Removes a file, or an empty folder."""

    def lock(self) -> Callable[[], object]:
        """Keeps other writers out until the returned function is called or the process dies."""


def storage_at(root: Path, setting: str = "output_dir") -> Storage:
    return RemoteStorage(root, setting) if is_remote(root) else LocalStorage(root, setting)


def list_if_possible(folder: Path) -> list[str]:
    """Whoever goes on to open the folder says why that fails."""
    try:
        return storage_at(folder).list("")
    except OSError:
        return []


def writable_by_chief(root: Path, setting: str = "output_dir") -> Storage:
    return storage_at(root, setting) if hosts.is_chief() else _ReadOnlyStorage(storage_at(root, setting))


class _ReadOnlyStorage:
    """What a host other than the chief has. It takes every step of a save with the others, and writes nothing."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self.root = storage, storage.root

    def locate(self, name: str) -> str:
        return self._storage.locate(name)

    def read(self, name: str) -> bytes:
        return self._storage.read(name)

    def list(self, folder: str) -> list[str]:
        return self._storage.list(folder)

    def write(self, name: str, *parts: bytes) -> None:
        pass

    def delete(self, name: str) -> None:
        pass

    def lock(self) -> Callable[[], object]:
        return lambda: None
