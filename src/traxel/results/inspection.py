"""Describes a run as plain data."""

import math
import os
from pathlib import Path
from typing import Any

from traxel.errors import UsageError
from traxel.inference.network_specs import is_stock
from traxel.inference.run_kinds import is_custom
from traxel.results.groups import read_group
from traxel.secrets import redact
from traxel.settings.checks import path_or_url
from traxel.trainer.checkpoints.finding import find_weights, stored_copies
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.reading import NoCheckpointError, find_damage
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import storage_at
from traxel.trainer.tracking.history import History


def inspect_run(path: str | os.PathLike[str], step: int | str = "latest") -> dict[str, Any]:
    """Returns a run's kind, step, settings and changes, weights, files and metrics.

    It reads every checkpoint and snapshot to tell its health. If none is whole, `files` is all there is.
    For a group it returns its seeds and sweeps, and in `members` the same for each run, or that run's `problem`.

    Args:
      path: The folder of a run or a group, a snapshot, or a kept checkpoint.
      step: Which checkpoint to describe: 'latest', 'best', or a step that was kept.
    """
    place = path_or_url("The run", path)
    if (group := read_group(place)) is None:
        return _inspect(place, step)
    members = {}
    for name in group.folders():
        try:
            members[name] = _inspect(place / name, step)
        except UsageError as error:
            members[name] = {"problem": redact(str(error))}
    return {"kind": "group", **group._asdict(), "sweeps": redact(group.sweeps), "members": members}


def _inspect(place: Path, step: int | str) -> dict[str, Any]:
    try:
        latest = find_weights(place)
    except NoCheckpointError:
        if files := _files(place, None):
            return {"files": files}
        raise
    checkpoint = latest if step == "latest" else find_weights(place, step)
    history = History.from_dict(checkpoint.history)
    return {
        "kind": checkpoint.network_spec["kind"],
        "trainer": checkpoint.settings["trainer"],
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "format_version": checkpoint.reading.format_version,
        "network": _network(checkpoint),
        "settings": checkpoint.settings,
        "changes": [
            change._replace(old=redact(change.old, change.name), new=redact(change.new, change.name))._asdict()
            for change in checkpoint.changes
        ],
        "n_weights": sum(array.size for array in checkpoint.weights.values()),
        "weights": _shapes(checkpoint.weights),
        "model_state": _shapes(checkpoint.model_state),
        "files": _files(place, latest),
        "best_checkpoints": checkpoint.best_checkpoints,
        "metrics": {
            mode: {tag: _extremes(history.get(mode, tag)) for tag in history.metrics_for_mode(mode)}
            for mode in history.modes
        },
    }


def _network(checkpoint: Checkpoint) -> str:
    if is_custom(checkpoint):
        return "not stored; the trainer builds it"
    spec = checkpoint.network_spec["network"]
    if is_stock(spec):
        return f"stock {spec['name']}"
    if spec["export"] is None:
        return "your own; loading needs its source"
    return f"your own; stored as an export from JAX {spec['jax_version']}"


def _shapes(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: {"shape": list(array.shape), "dtype": array.dtype.name} for name, array in arrays.items()}


def _extremes(points: list[tuple[int, float]]) -> dict[str, Any]:
    finite = [point for point in points if math.isfinite(point[1])] or points
    chosen = {
        "latest": points[-1],
        "lowest": min(finite, key=lambda point: point[1]),
        "highest": max(finite, key=lambda point: point[1]),
    }
    return {name: {"step": step, "value": value} for name, (step, value) in chosen.items()}


def _files(place: Path, latest: Checkpoint | None) -> list[dict[str, Any]]:
    steps: dict[Path, int | None] = {at / layout.RECORD: step for step, at in stored_copies(place, latest)}
    folders = [layout.kept_folder(label) for label in (*layout.BEST_LABELS, layout.BEST_WEIGHTS)]
    folders += [f"{layout.SET_ASIDE}/{name}" for name in storage_at(place).list(layout.SET_ASIDE)]
    for folder in folders:
        steps.setdefault(place / folder / layout.RECORD, None)
    own = place if place.is_file() else place / layout.RECORD
    is_run = (place / layout.KEPT / layout.SAVED_MARK).exists()
    checked: dict[str, str | None] = {}  # The checkpoints share their segments, which may be most of the run.
    entries = [_health(None, own, checked)] if own.exists() or is_run else []
    for path, step in steps.items():
        entry = _health(step, path, checked)
        if entry["is_whole"] or path.exists():  # A run that is training may have deleted it meanwhile.
            entries.append(entry)
    return redact(entries)


def _health(step: int | None, path: Path, checked: dict[str, str | None]) -> dict[str, Any]:
    entry = {"path": str(path), "step": step, "is_whole": False}
    if not path.exists():
        return entry | {"problem": f"{path} is missing"}
    try:
        checkpoint, problems = find_damage(path, checked)
    except UsageError as error:
        return entry | {"problem": str(error)}
    if problems:
        others = f", and {len(problems) - 1:,} more of its files" if len(problems) > 1 else ""
        return entry | {"step": checkpoint.step, "problem": problems[0] + others}
    return entry | {"step": checkpoint.step, "is_whole": True, "is_snapshot": checkpoint.is_snapshot}
