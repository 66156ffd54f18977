"""What a `model.pkl` must hold before anything acts on it. It may have come from anyone."""

import re
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.secrets import redact, redact_binding
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.format.encoding import ARRAY_SECTIONS
from traxel.trainer.storage import layout

_TEXT_OR_NONE = (str, type(None))
_CURVE = {"steps": np.ndarray, "values": np.ndarray}
_SIDE_FILE = {"name": re.compile(rf"({layout.KEPT}/\d+/)?[a-z]+-[0-9a-f]{{16}}\.pkl"), "sha256": str}
_SEGMENT_NAME = re.compile(rf"(\.\./\.\./)?{layout.SEGMENTS}/[a-z]+-\d+-[0-9a-f]{{16}}\.pkl")
_BEST = {"metric": str, "value": float | int, "step": int}

# A form is a type, a pattern, a list of one form, a dict of forms by key, or a dict from one form of key to one form.
_OF_A_SNAPSHOT: dict[Any, Any] = {
    "step": int,
    "epoch": int,
    "n_devices": int,
    "settings": {"trainer": str, "random_seed": int},
    "bindings": {str: str},
    "changes": [{"step": int, "name": str, "old": str, "new": str}],
    "blueprint": dict,
    "weights": {str: np.ndarray},
    "model_state": {str: np.ndarray},
    "history": {str: {str: _CURVE}},
    "side_files": {re.compile("slots|extras|source|components"): _SIDE_FILE},
}
_OF_A_CHECKPOINT = _OF_A_SNAPSHOT | {
    "logs": {str: [{"name": _SEGMENT_NAME, "sha256": str, "start": int, "end": int}]},
    "permanent_steps": [int],
    "best_checkpoints": {re.compile("|".join(layout.BEST_LABELS)): _BEST},
    "origin": _TEXT_OR_NONE,
    "snapshot_dir": str,
    "snapshot_owner": _TEXT_OR_NONE,
    "has_snapshot": bool,
}
# Older files, or those of some trainers, lack these.
_IF_PRESENT = {
    "best": _BEST,
    "budget_step": (int, type(None)),
    "callbacks": dict,
    "components": {str: np.ndarray},
    "fingerprints": {str: str},
    "is_plain_jax": bool,
    "logged_curves": [[str]],
    "losses": [{"step": int, "log": str, "n_rows": int}],
    "phase_steps": {str: int},
    "stop_reason": _TEXT_OR_NONE,
}


def checked(stored: dict[str, Any], name: str) -> Checkpoint:
    """Returns the checkpoint that a decoded file holds, or refuses it."""
    form = _OF_A_SNAPSHOT if stored.get("is_snapshot") else _OF_A_CHECKPOINT
    problem = _misfit(stored, form | {key: part for key, part in _IF_PRESENT.items() if key in stored}, "")
    if not (problem or stored.get("is_snapshot")):
        inline = [section for section in ARRAY_SECTIONS if section not in (*stored["side_files"], *_IF_PRESENT)]
        problem = _misfit(stored, {section: {str: np.ndarray} for section in inline}, "")
    if problem:
        raise UsageError(f"{name} is not a checkpoint as Traxel writes them, so it is left alone: {problem}.")
    return _without_secrets(Checkpoint.from_stored(stored))


def _without_secrets(checkpoint: Checkpoint) -> Checkpoint:
    """The first release stored them, and they must not be printed or passed on."""
    changes = [
        change._replace(old=redact_binding(change.name, change.old), new=redact_binding(change.name, change.new))
        for change in checkpoint.changes
    ]
    return checkpoint.replace(origin=redact(checkpoint.origin), settings=redact(checkpoint.settings), changes=changes)


def _misfit(value: Any, form: Any, path: str) -> str | None:
    if isinstance(form, re.Pattern):
        return None if isinstance(value, str) and form.fullmatch(value) else f"{path} may not be {value!r:.80}"
    kind: Any = type(form) if isinstance(form, list | dict) else form
    if not isinstance(value, kind):
        return f"{path} may not be a {type(value).__name__}"
    if isinstance(form, list):
        parts = [(item, form[0], f"{path}/{index}") for index, item in enumerate(value)]
    elif not isinstance(form, dict):
        return None
    elif isinstance(key_form := next(iter(form)), str):
        if missing := [key for key in form if key not in value]:
            return f"it lacks {f'{path}/{missing[0]}'.removeprefix('/')}"
        parts = [(value[key], form[key], f"{path}/{key}".removeprefix("/")) for key in form]
    else:
        parts = [(key, key_form, f"a name in {path}") for key in value]
        parts += [(item, form[key_form], f"{path}/{key}") for key, item in value.items()]
    return next(filter(None, (_misfit(*part) for part in parts)), None)
