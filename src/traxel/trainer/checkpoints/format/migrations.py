"""Gives the training state of a first-release checkpoint the layout of today's."""

from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.named_arrays import NamedArrays, under

_PROGRESS, _TOTALS = "replay/progress", "replay/totals"
_MODEL_LOSS = "simple/world_model_loss"


def migrated(checkpoint: Checkpoint) -> Checkpoint:
    """Takes one with its side files read."""
    is_simple_without_components = "world_model" in checkpoint.network_spec and under("world_model", checkpoint.slots)
    return _with_simple_in_phases(checkpoint) if is_simple_without_components else checkpoint


def _with_simple_in_phases(old: Checkpoint) -> Checkpoint:
    """Its world model lay among the slots, its policy's draft among the extras, and its counters with the replay."""
    draft = under("draft", old.extras)
    components = {
        **_prefixed("world_model", under("world_model", old.slots)),
        **_prefixed("draft/weights", under("weights", draft)),
        **_prefixed("draft/model_state", under("model_state", draft)),
    }
    new = old.replace(slots=under("policy", old.slots), extras=under("extras", draft), components=components)
    if old.is_initial:
        return new
    rollout_size = old.settings["n_simulated_envs"] * old.settings["simulated_horizon"]
    counters = {
        "world_model": old.source[f"{_PROGRESS}/model_updates"],
        "simulated": old.source[f"{_PROGRESS}/simulated_epochs"] * rollout_size,
    }
    source = {name: array for name, array in old.source.items() if not name.startswith((_PROGRESS, _TOTALS))}
    source |= {f"phases/{phase}/step_in_epoch": in_epoch for phase, (in_epoch, _) in counters.items()}
    for tag, total in under(_TOTALS, old.source).items():
        source[f"phases/{'world_model' if tag == _MODEL_LOSS else 'simulated'}/totals/{tag}"] = total
    return new.replace(source=source, phase_steps={phase: int(in_all) for phase, (_, in_all) in counters.items()})


def _prefixed(prefix: str, arrays: NamedArrays) -> NamedArrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}
