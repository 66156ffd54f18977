"""Keeps other writers out of a place that has no locks."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Protocol

from traxel.errors import LockedError, RunError, UsageError

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_N_RENEWALS = 6  # In the length of a lease.
_lapsed_holders: set[tuple[Any, Any]] = set()  # A group's runs have one holder, and one wait is enough.


class Files(Protocol):
    """What a lease needs of a `Storage`."""

    def locate(self, name: str) -> str: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None: ...

    def create(self, name: str, data: bytes) -> None:
        """Raises `FileExistsError` if the file is there."""

    def delete(self, name: str) -> None: ...


class Lease:
    """A file that its holder keeps changing. One that stays the same for its length is free: no clock must agree."""

    def __init__(self, storage: Files, name: str) -> None:
        self._storage, self._name = storage, name
        self._holder = {"id": uuid.uuid4().hex, "machine": _machine(), "pid": os.getpid()}
        self._is_released = threading.Event()
        try:
            if (found := self._read()) is None:
                storage.create(name, self._content())
            else:
                self._take_over(found)
        except FileExistsError:
            pass  # Another was quicker, or a retry met this one's own first try.
        if not self._is_ours():
            raise self._taken()
        self._renewer = threading.Thread(target=self._keep_renewing, name="traxel-lease", daemon=True)
        self._renewer.start()

    def confirm(self) -> None:
        if not self._is_ours():
            raise RunError(f"Another process has taken over {self._storage.locate('')}, so this one writes no more.")

    def release(self) -> None:
        self._is_released.set()
        if threading.current_thread() is not self._renewer:  # The garbage collector may release it from there.
            self._renewer.join()
        with contextlib.suppress(OSError):
            if self._is_ours():
                self._storage.delete(self._name)

    def _take_over(self, found: dict[str, Any]) -> None:
        holder = found.get("machine"), found.get("pid")
        if holder not in _lapsed_holders and not _is_known_dead(found):
            logger.info(
                "Waiting up to %g seconds for the lease on %s to run out.", LEASE_SECONDS, self._storage.locate("")
            )
            for _ in range(_N_RENEWALS):
                time.sleep(LEASE_SECONDS / _N_RENEWALS)
                if self._read() not in (found, None):
                    raise self._taken()
            _lapsed_holders.add(holder)
        self._storage.write(self._name, self._content())

    def _keep_renewing(self) -> None:
        while not self._is_released.wait(LEASE_SECONDS / _N_RENEWALS):
            with contextlib.suppress(OSError):  # A save will report it.
                if not self._is_ours():
                    return
                self._storage.write(self._name, self._content())

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"renewal": time.time_ns()}).encode()

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._storage.read(self._name)))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}  # A local run's lock file, which was copied along.

    def _is_ours(self) -> bool:
        return (self._read() or {}).get("id") == self._holder["id"]

    def _taken(self) -> UsageError:
        return LockedError(
            f"Another process is training in {self._storage.locate('')}. Stop it, or choose another place."
        )


def _machine() -> str:
    """Containers may share a host name, and still not see each other's processes."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return socket.gethostname()


def _is_known_dead(holder: dict[str, Any]) -> bool:
    if holder.get("machine") != _machine():
        return not holder
    try:
        os.kill(holder["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
