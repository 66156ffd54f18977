"""Gives a run the id under which trackers know it. A moved folder keeps its id, and a copy gets another."""

import json
import re
import uuid
from pathlib import Path
from typing import Any

from traxel.imports import group_folder
from traxel.secrets import redact_text
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import Storage, storage_at
from traxel.trainer.trackers.tracker import TrackedRun
from traxel.urls import is_remote, is_url


def identify(storage: Storage) -> TrackedRun:
    """The id is stored before any tracker hears of it, so that no kill can make a second tracked run."""
    folder, stored = storage.root, _read(storage)
    place = redact_text(str(folder))
    is_kept = bool(stored) and (stored["folder"] == place or _has_moved(stored, folder))
    record = {"id": stored["id"] if is_kept else uuid.uuid4().hex, "folder": place}
    if record != stored:
        storage.write(layout.TRACKED_RUN, json.dumps(record).encode())
    group = group_folder(folder)
    name = "/".join(folder.parts[len(group.parts) - 1 :])
    return TrackedRun(record["id"], name, None if group == folder else group.name, folder)


def _read(storage: Storage) -> dict[str, str]:
    try:
        stored = json.loads(storage.read(layout.TRACKED_RUN))
        return stored if re.fullmatch("[0-9a-f]{32}", stored["id"]) and isinstance(stored["folder"], str) else {}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}


def _has_moved(stored: dict[str, str], folder: Any) -> bool:
    """A run's files may come from anyone, so a URL that they name is opened only if it is in this run's own bucket."""
    if is_url(stored["folder"]):
        bucket = "/".join(str(folder).split("/")[:3]) + "/"
        if not (is_remote(folder) and stored["folder"].startswith(redact_text(bucket))):
            return False
        old = folder.with_segments(bucket + stored["folder"].removeprefix(redact_text(bucket)))
        return _read(storage_at(old)).get("id") != stored["id"]
    old = Path(stored["folder"])
    return _read(storage_at(old)).get("id") != stored["id"] or (not is_remote(folder) and old.samefile(folder))
