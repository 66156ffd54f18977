"""`traxel export`."""

import argparse

from traxel.cli.commands.saved_run import SavedRun
from traxel.cli.printing import show
from traxel.export.formats import FORMATS, choose_format


def run_export(flags: argparse.Namespace) -> None:
    format = choose_format(flags.to, flags.format)
    run = SavedRun(flags)
    to = flags.to or f"{run.name}_{run.checkpoint.step}{FORMATS[format].suffixes[0]}"
    run.use(lambda trained: trained.export(to, format, overwrite=flags.overwrite))
    show(f"Wrote step {run.checkpoint.step:,} of {flags.run} to {to}.")
