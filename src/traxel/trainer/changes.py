"""Finds the settings that differ between a checkpoint and the run that resumes from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from traxel.settings.flat import flat_values
from traxel.trainer.settings import RunSettings, SaveSettings, SnapshotSettings

_UNSET = "(not set)"
# These say what is written, and where the work is done. They change neither the weights nor the scores.
_BESIDE_TRAINING = {
    *flat_values(RunSettings(SaveSettings(), SnapshotSettings())).keys() - {"random_seed"},
    *("output_dir", "checkpoint_at", "eval_video_steps", "trajectory_dump_dir", "max_resume_steps", "shard_weights"),
    *("n_workers", "work_beside_workers", "worker_timeout_seconds", "replay_location"),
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


def find_changes(record: Mapping[str, Any], settings: Mapping[str, Any], bindings: Mapping[str, str]) -> list[Change]:
    """Where both sides have gin bindings, they speak for the settings of their names: the user typed them."""
    if not (bindings and record["bindings"]):
        bindings, record = {}, {**record, "bindings": {}}
    bound = {name.rpartition(".")[2] for name in (*bindings, *record["bindings"])}
    old, new = (
        {name: repr(value) for name, value in plain.items() if name not in bound} | dict(typed)
        for plain, typed in [(record["settings"], record["bindings"]), (settings, bindings)]
    )
    return [
        Change(record["step"], name, old.get(name, _UNSET), new.get(name, _UNSET))
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
