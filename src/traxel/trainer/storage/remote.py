"""A store that fsspec reaches, as a place for checkpoints."""

import contextlib
import posixpath
from collections.abc import Callable
from typing import Any

from traxel.errors import UsageError
from traxel.secrets import redact_text
from traxel.trainer.storage.lease import Lease
from traxel.urls import has_real_folders, retried, upload

_LEASE_NAME = ".lock"


class RemoteStorage:
    """`setting` is what the user calls the folder, for messages."""

    def __init__(self, root: Any, setting: str) -> None:
        self.root, self._setting = root, setting
        self._lease: Lease | None = None

    def locate(self, name: str) -> str:
        return redact_text(str(self.root / name))

    def read(self, name: str) -> bytes:
        return retried(lambda: self.root.fs.cat_file(self._path(name)))

    def write(self, name: str, *parts: bytes) -> None:
        if self._lease:
            self._lease.confirm()
        upload(self.root / name, b"".join(parts))

    def create(self, name: str, data: bytes) -> None:
        upload(self.root / name, data, mode="create")

    def list(self, folder: str) -> list[str]:
        inside = self._path(folder).rstrip("/")
        try:
            paths = retried(lambda: self.root.fs.ls(inside, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != inside})

    def delete(self, name: str) -> None:
        """In an object store, a folder is gone with its last object."""
        if self._lease:
            self._lease.confirm()
        system, path = self.root.fs, self._path(name)
        with contextlib.suppress(FileNotFoundError):
            retried(
                lambda: system.rmdir(path) if has_real_folders(system) and system.isdir(path) else system.rm_file(path)
            )

    def lock(self) -> Callable[[], object]:
        try:
            self._lease = Lease(RemoteStorage(self.root, self._setting), _LEASE_NAME)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self._setting} {self.locate('')}: {error.strerror}. Check the address."
            ) from error
        return self._lease.release

    def _path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.root.path, name))
