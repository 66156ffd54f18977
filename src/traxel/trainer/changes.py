"""Finds the settings that differ between a checkpoint and the run that resumes from it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from traxel.secrets import HIDDEN, is_secret, redact, redact_text
from traxel.settings.describe import describe, is_described_by
from traxel.settings.flat import flat_values
from traxel.trainer.settings import RunSettings, SaveSettings, SnapshotSettings

OF_THE_START = ("init_checkpoint", "init_prefixes", "resume_from")
"""These act once, so a run that goes on keeps the values that it began with."""

_UNSET = "(not set)"
# These say what is written, and where the work is done. They change neither the weights nor the scores.
_BESIDE_TRAINING = {
    *flat_values(RunSettings(SaveSettings(), SnapshotSettings())).keys() - {"random_seed"},
    *("output_dir", "checkpoint_at", "eval_video_steps", "trajectory_dump_dir", "max_resume_steps", "shard_weights"),
    *("n_workers", "work_beside_workers", "worker_timeout_seconds", "replay_location", "train_sample_size"),
}


class Change(NamedTuple):
    """A setting that was given a new value when the run resumed at `step`."""

    step: int
    name: str
    old: str
    new: str

    @property
    def bears_on_training(self) -> bool:
        owner, _, name = self.name.rpartition(".")
        is_budget = name in ("steps", "n_epochs") and owner.rpartition(".")[2] in ("train", "train_rl")
        return not is_budget and name not in _BESIDE_TRAINING

    def __str__(self) -> str:
        return f"At step {self.step}, {self.name} changed from {self.old} to {self.new}."


class Given(NamedTuple):
    """What a trainer was given.

    Attributes:
      values: By name, as they were given.
      defaults: Of those that are the trainer's own arguments.
      bindings: The front end's names and text for them.
      unbound: The names among `bindings` that hold a default.
    """

    values: Mapping[str, Any]
    defaults: Mapping[str, Any]
    bindings: Mapping[str, str]
    unbound: Collection[str]


def find_changes(record: Mapping[str, Any], now: Given) -> list[Change]:
    """Where both sides have gin bindings, they speak for the settings of their names: the user typed them.

    A setting that was added to Traxel after the checkpoint was written is no change while it has its default.
    """
    old_text, new_text = (record["bindings"], now.bindings) if record["bindings"] and now.bindings else ({}, {})
    bound = {_last_part(name) for name in (*old_text, *new_text)}
    old_values, changed = record["settings"], {}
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
        old, new = (_without_secrets(name, text[name]) if name in text else _UNSET for text in (old_text, new_text))
        is_same = new in (old, repr(HIDDEN)) if name in old_text else name in now.unbound
        if not is_same and _last_part(name) not in OF_THE_START:
            changed[name] = old, new
    return [Change(record["step"], name, *changed[name]) for name in sorted(changed)]


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _without_secrets(name: str, text: str) -> str:
    return repr(HIDDEN) if is_secret(name) and not text.isdecimal() and text != "None" else redact_text(text)
