"""Finds the settings that differ between a checkpoint and the run that resumes from it."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from traxel.secrets import HIDDEN, redact, redact_binding
from traxel.settings.describe import describe, is_described_by
from traxel.settings.flat import flat_values
from traxel.trainer.checkpoints.format.checkpoint import Change, Checkpoint
from traxel.trainer.settings import RunSettings, SaveSettings, SnapshotSettings

OF_THE_START = ("init_checkpoint", "init_mapping", "init_prefixes", "resume_from")
"""These act once, so a run that goes on keeps the values that it began with."""

_UNSET = "(not set)"
_NEW_DEFAULTS = {("save_every_seconds", "10.0", "'auto'")}  # Changes that Traxel made, and not the user.
# These say what is written, and where the work is done. They change neither the weights nor the scores.
BESIDE_TRAINING = {
    *flat_values(RunSettings(SaveSettings(), SnapshotSettings())).keys() - {"random_seed", "callbacks"},
    *("output_dir", "checkpoint_at", "eval_video_steps", "trajectory_dump_dir", "max_resume_steps", "shard_weights"),
    *("n_workers", "work_beside_workers", "worker_timeout_seconds", "replay_location", "train_sample_size"),
    "log_info",
}


class Given(NamedTuple):
    """What a trainer was given.

    Attributes:
      values: By name, as they were given.
      defaults: Of those that are the trainer's own arguments.
      bindings: The front end's names and text for them.
      unbound: The names among `bindings` that hold a default.
      owners: The trainer's classes and the entry points. A setting may be bound under any of these names.
    """

    values: Mapping[str, Any]
    defaults: Mapping[str, Any]
    bindings: Mapping[str, str]
    unbound: Collection[str]
    owners: Collection[str]


def find_changes(checkpoint: Checkpoint, now: Given) -> list[Change]:
    """Where both sides have gin bindings, they speak for the settings of their names: the user typed them.

    A setting that was added to Traxel after the checkpoint was written is no change while it has its default.
    """
    old_text, new_text = (checkpoint.bindings, now.bindings) if checkpoint.bindings and now.bindings else ({}, {})
    old_text, new_text = without_trackers(old_text, new_text)
    old_text = _under_new_names(old_text, new_text, now.owners)
    bound = {_last_part(name) for name in (*old_text, *new_text)}
    old_values, changed = checkpoint.settings, {}
    for name in (old_values.keys() | now.values.keys()) - bound - set(OF_THE_START):
        value = now.values.get(name)
        if name not in old_values:
            is_same = name in now.defaults and describe(value) == describe(now.defaults[name])
        else:
            is_same = name in now.values and is_described_by(value, old_values[name])
        if not is_same:
            old = repr(old_values[name]) if name in old_values else _UNSET
            changed[name] = old, repr(redact(describe(value), name)) if name in now.values else _UNSET
    for name in old_text.keys() | new_text.keys():
        old, new = (redact_binding(name, text[name]) if name in text else _UNSET for text in (old_text, new_text))
        is_same = new in (old, repr(HIDDEN)) if name in old_text else name in now.unbound
        is_same |= (old, new) == (repr(HIDDEN), _UNSET)  # A default that is a secret is left out of the bindings.
        if not is_same and _last_part(name) not in OF_THE_START:
            changed[name] = old, new
    names = [name for name in sorted(changed) if (_last_part(name), *changed[name]) not in _NEW_DEFAULTS]
    return [Change(checkpoint.step, name, *changed[name]) for name in names]


def without_trackers(*sides: Mapping[str, str]) -> list[dict[str, str]]:
    """Leaves out `trackers`, and the bindings and macros that only they use, on whichever side they do."""
    rests = [{name: text for name, text in side.items() if _last_part(name) != "trackers"} for side in sides]
    of_trackers = set().union(*(_used_by(side.keys() - rest, side) for side, rest in zip(sides, rests, strict=True)))
    of_others = set().union(*(_used_by(rest.keys() - of_trackers, rest) for rest in rests))
    return [{name: text for name, text in rest.items() if name in of_others} for rest in rests]


def _used_by(names: Iterable[str], bindings: Mapping[str, str]) -> set[str]:
    """Returns the names, with the macros and the bindings of the configurables that they refer to, at any depth."""
    found = list(names)
    for name in found:
        for sign, target in re.findall(r"([@%])([\w./]+)", bindings[name]):
            users = [each for each in bindings if sign == "@" and _owner(each) == re.split("[./]", target)[-1]]
            found += [each for each in users or [target] if each in bindings and each not in found]
    return set(found)


def _owner(name: str) -> str:
    return re.split("[./]", name.rpartition(".")[0])[-1]


def _under_new_names(old: Mapping[str, str], new: Mapping[str, str], owners: Collection[str]) -> dict[str, str]:
    """`AWR.beta` and `MyAwr.beta` are one setting, so a binding that has moved is compared with its former self."""

    def settings_only_in(names: Mapping[str, str], others: Mapping[str, str]) -> dict[str, str]:
        parts = {name: re.split("[./]", name) for name in names if name not in others and "." in name}
        return {setting: name for name, (*_, owner, setting) in parts.items() if owner in owners}

    gone, added = settings_only_in(old, new), settings_only_in(new, old)
    renamed = {name: added[setting] for setting, name in gone.items() if setting in added}
    return {renamed.get(name, name): text for name, text in old.items()}


def net_changes_at(step: int, changes: Sequence[Change]) -> list[Change]:
    """Leaves out a setting that was changed and changed back."""
    net: dict[str, Change] = {}
    for change in changes:
        if change.step == step:
            net[change.name] = change._replace(old=net.get(change.name, change).old)
    return [change for change in net.values() if change.old != change.new]


def of_training(changes: Sequence[Change], bindings: Mapping[str, str]) -> list[Change]:
    """Returns those that bear on the weights or the scores. A macro does if anything that uses it does."""

    @functools.cache
    def bears(name: str) -> bool:
        if users := [user for user, text in bindings.items() if re.search(rf"%{re.escape(name)}(?![\w./])", text)]:
            return any(map(bears, users))
        owner, _, last = name.rpartition(".")
        is_budget = last in ("steps", "n_epochs") and _last_part(owner) in ("train", "train_rl")
        return not is_budget and last not in BESIDE_TRAINING

    return [change for change in changes if bears(change.name)]


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
