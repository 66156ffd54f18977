"""What TensorBoard shows of a start beside its curves: the columns of HParams, and tables in the Text tab."""

import ast
import math
from collections.abc import Mapping
from typing import Any

from traxel.jaxboard.hparams import to_columns
from traxel.text import aligned
from traxel.trainer.named_arrays import leaves_by_name
from traxel.trainer.starting.changes import BESIDE_TRAINING, without_trackers
from traxel.trainer.starting.provenance import Provenance
from traxel.trainer.state import Learner
from traxel.trainer.tracking.stock_metrics import MODEL_TABLE, SETTINGS_CHANGES, SETTINGS_TABLE
from traxel.trainer.tracking.summaries import Notes

_BOOKKEEPING = {*BESIDE_TRAINING, "trainer_class", "eval_at", "eval_every_n", "eval_frequency"} - {
    "init_checkpoint",
    "init_prefixes",
}
_MOST_ARRAYS_LISTED = 1000


def notes_of(provenance: Provenance, shapes: Learner) -> Notes:
    settings = aligned([(name, str(value)) for name, value in sorted(provenance.settings.items())])
    texts = {SETTINGS_TABLE: settings, MODEL_TABLE: _model_table(shapes)}
    if provenance.changes:
        texts[SETTINGS_CHANGES] = "\n".join(map(str, provenance.changes))
    return Notes(_hparams(provenance), texts)


def _hparams(provenance: Provenance) -> dict[str, Any]:
    """The settings that bear on the result, and the bindings that say more than those."""
    settings = {name: value for name, value in provenance.values.items() if name not in _BOOKKEEPING}
    columns, bindings = to_columns(settings), provenance.bindings
    bound = {}
    for name, text in without_trackers(bindings)[0].items():
        owner, _, argument = name.rpartition(".")
        if owner in provenance.owners and (argument in settings or argument in _BOOKKEEPING):
            continue
        value = _bound_value(text, bindings)
        holders = [column for column, cell in columns.items() if cell == owner.rpartition("/")[2]]
        if not any(value is None or f"{holder}.{argument}" in columns for holder in holders):
            bound[name] = value
    return bound | settings


def _bound_value(text: str, bindings: Mapping[str, str]) -> Any:
    """A reference gives its name, and a macro its own binding's value."""
    for _ in bindings:
        if not (text.startswith("%") and text[1:] in bindings):
            break
        text = bindings[text[1:]]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text.removeprefix("@").removesuffix("()")


def _model_table(shapes: Learner) -> str:
    tables = []
    for title, tree in [("weights", shapes.weights), ("model state", shapes.model_state)]:
        if leaves := leaves_by_name(tree):
            sizes = {name: math.prod(leaf.shape) for name, leaf in leaves.items()}
            rows = [(name, str(list(x.shape)), str(x.dtype), f"{sizes[name]:,}") for name, x in leaves.items()]
            if len(rows) > _MOST_ARRAYS_LISTED:
                rows[_MOST_ARRAYS_LISTED:] = [(f"and {len(rows) - _MOST_ARRAYS_LISTED:,} more", "", "", "")]
            total = "in all", "", "", f"{sum(sizes.values()):,}"
            tables.append(aligned([(title, "shape", "type", "size"), *rows, total]))
    return "\n\n".join(tables)
