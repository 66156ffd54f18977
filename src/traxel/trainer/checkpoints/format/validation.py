"""What a `model.pkl` must hold before anything acts on it. It may have come from anyone."""

import re
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.secrets import redact, redact_binding
from traxel.trainer.checkpoints.format.encoding import ARRAY_SECTIONS, Record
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
    "side_files": {re.compile("slots|extras|source"): _SIDE_FILE},
}
_OF_A_CHECKPOINT = _OF_A_SNAPSHOT | {
    "logs": {str: [{"name": _SEGMENT_NAME, "sha256": str, "start": int, "end": int}]},
    "logged_curves": [[str]],
    "permanent_steps": [int],
    "best_checkpoints": {re.compile("|".join(layout.BEST_LABELS)): _BEST},
    "fingerprints": {str: str},
    "origin": _TEXT_OR_NONE,
    "snapshot_dir": str,
    "snapshot_owner": _TEXT_OR_NONE,
    "has_snapshot": bool,
}
_ADDED_SINCE_THE_FIRST_RELEASE: Record = {
    "is_initial": False,
    "owes_curves": False,
    "fingerprints": {},
    "logged_curves": [],
    "libraries": None,
    "budget_step": None,
    "losses": [],
}


def checked(stored: Record, name: str) -> Record:
    """Returns the record with defaults for what an older one lacks, or refuses it."""
    record = _ADDED_SINCE_THE_FIRST_RELEASE | stored
    form = _OF_A_SNAPSHOT if record.get("is_snapshot") else _OF_A_CHECKPOINT
    problem = _misfit(record, form | ({"best": _BEST} if "best" in record else {}), "")
    if not (problem or record.get("is_snapshot")):
        inline = [section for section in ARRAY_SECTIONS if section not in record["side_files"]]
        problem = _misfit(record, {section: {str: np.ndarray} for section in inline}, "")
    if problem:
        raise UsageError(f"{name} is not a checkpoint as Traxel writes them, so it is left alone: {problem}.")
    # The first release stored secrets, and they must not be printed or passed on.
    changes = [
        {**change, **{side: redact_binding(change["name"], change[side]) for side in ("old", "new")}}
        for change in record["changes"]
    ]
    origin = {"origin": redact(record["origin"])} if "origin" in record else {}
    return record | origin | {"settings": redact(record["settings"]), "changes": changes}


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
