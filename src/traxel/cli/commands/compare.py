"""`traxel compare`."""

import argparse
from collections.abc import Sequence

from traxel.cli.printing import show, show_json, show_table, show_text
from traxel.errors import UsageError
from traxel.results.comparison import compare_runs
from traxel.results.comparison_tables import tables_of


def run_compare(flags: argparse.Namespace) -> None:
    options = {name: getattr(flags, name) for name in ("labels", "highest", "lowest", "overwrite")}
    comparison = compare_runs(flags.runs, flags.to, threshold=_threshold(flags.threshold), **options)
    if flags.json:
        show_json(comparison)
        return
    for index, (title, rows) in enumerate(tables_of(comparison).items()):
        if index:
            show_text("")
        show_table(rows, title)
    if comparison["notes"]:
        show_text("\n".join(["", *comparison["notes"]]))
    if flags.to:
        show(f"Wrote {flags.to}.")


def _threshold(given: Sequence[str]) -> float | dict[str, float] | None:
    try:
        named = {name: float(value) for name, _, value in (each.rpartition("=") for each in given)}
    except ValueError:
        named = {}
    if len(named) != len(given) or ("" in named and len(named) > 1):
        raise UsageError(
            "--threshold takes one number, or one for each environment, as in --threshold=CartPole-v1=475."
        )
    return named.get("", named or None)
