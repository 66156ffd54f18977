"""The bindings that a run was trained with, some of which it keeps when a config resumes it."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path

from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import Binding, Config, Source, is_users_own, name_of
from traxel.cli.gin_config.references import Graph
from traxel.errors import UsageError
from traxel.trainer.checkpoints.reading import saved_checkpoint
from traxel.trainer.named_arrays import list_some

_RL_TRAINER_CLASS = ("", "traxel.rl.train_rl", "trainer_class")


def recorded_bindings(config: Config, folders: Iterable[Path]) -> Mapping[str, str] | None:
    """Reads the first of these folders to hold a run, or else the config's `resume_from`. A new run has None."""
    # gin looks up a macro when it is copied.
    branches = [copy.deepcopy(value) for key, value in config.values().items() if key[2] == "resume_from"]
    checkpoint = saved_checkpoint(*folders, *branches)
    return checkpoint.bindings if checkpoint else None


def refuse_run_without_inherited(config: Config, folders: Iterable[Path]) -> None:
    """Traxel 0.1.0 dropped a base's bindings without a word. To apply them now would change a run in its middle."""
    graph = Graph(config)
    chosen = graph.in_force.get(_RL_TRAINER_CLASS)
    if chosen is None or not internals.is_reference(chosen.value):
        return
    call = chosen.value.config_key
    inherited = [b for b in graph.taken_by(call) if b.key[1] != call[1] and not is_users_own(b.key[1])]
    for folder in folders if inherited else ():
        recorded = checkpoint.bindings if (checkpoint := saved_checkpoint(folder)) else {}
        bases = {internals.short_name(base) for base in graph.lineage(call[1])[1:] if not is_users_own(base)}
        owners = {name.rpartition("/")[2].rpartition(".")[0] for name in recorded}
        if recorded.get(chosen.name) != repr(chosen.value) or bases & owners:
            continue
        dropped = [
            f"{binding.name} ({binding.place})"
            for binding in inherited
            if _went_unnoticed(binding, config, folder)
            and recorded.get(name_of(("", call[1], binding.key[2]))) != repr(binding.value)
        ]
        if dropped:
            raise UsageError(
                f"The run in {folder} was trained without these bindings, since {internals.short_name(call[1])} did "
                f"not get those of its base class then. Nothing was changed:{list_some(dropped)}\n"
                f"To go on as it began, give --output_dir={folder} and no --config_file. "
                "To train with them, choose a new output_dir."
            )


def _went_unnoticed(binding: Binding, config: Config, folder: Path) -> bool:
    """Any other binding for a class that was never called was refused, so the user has added it since."""
    if binding.source is Source.TRAXEL:
        return binding.file is None or binding.file.parent != folder
    position = next(index for index, each in enumerate(config.bindings) if each is binding)
    choices = [index for index, each in enumerate(config.bindings) if each.key == _RL_TRAINER_CLASS]
    return binding.source is Source.FILE and len(choices) > 1 and position < choices[-1]
