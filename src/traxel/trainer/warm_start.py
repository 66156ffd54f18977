"""Starts a new run from another's weights."""

import logging
from collections.abc import Mapping
from pathlib import Path

from traxel.errors import UsageError, suggest
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.trax_files import holds_trax_checkpoint, read_trax_checkpoint
from traxel.trainer.named_arrays import NamedArrays, from_named, list_some, mismatches, to_named
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)


def warm_start(learner: Learner, path: Path, prefixes: Mapping[str, str] | None) -> Learner:
    """Copies weights and model state by name: all of them, or those under the prefixes."""
    record = read_trax_checkpoint(path) if holds_trax_checkpoint(path) else find_weights(path)
    sections = ("weights", "model_state")
    stored = {name: array for section in sections for name, array in record[section].items()}
    fresh = to_named(learner.weights) | to_named(learner.model_state)
    if prefixes is None:
        copied, wanted = stored, fresh
        fix = "To copy only some weights, name them in init_prefixes, such as ['torso']."
    else:
        copied = {k: v for old, new in prefixes.items() for k, v in _rename(stored, old, new, path).items()}
        wanted = {name: array for name, array in fresh.items() if name in copied}
        fix = "Narrow init_prefixes, or rename with a dict: {'name in the checkpoint': 'name here'}."
    if problems := mismatches(wanted, copied):
        raise UsageError(f"init_checkpoint {path} does not fit this model:{list_some(problems)}\n{fix}")
    logger.info(
        "Copied %d of %d arrays from %s (step %d):%s",
        *(len(copied), len(fresh), path, record["step"], list_some(sorted(copied), limit=len(copied))),
    )
    return learner._replace(**{section: from_named(getattr(learner, section), copied) for section in sections})


def _rename(stored: NamedArrays, old: str, new: str, path: Path) -> NamedArrays:
    """A prefix covers whole parts of a name: `dense_1` does not match `dense_10/kernel`."""
    start = f"{old}/" if old else ""
    renamed = {
        f"{new}/{name[len(start) :]}".strip("/"): array
        for name, array in stored.items()
        if f"{name}/".startswith(start)
    }
    if not renamed:
        tops = sorted({name.partition("/")[0] for name in stored})
        raise UsageError(
            f"Nothing in init_checkpoint {path} matches the prefix {old!r}. "
            f"Its names start with: {', '.join(tops)}.{suggest(old, tops)}"
        )
    return renamed
