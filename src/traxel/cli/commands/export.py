"""`traxel export`."""

import argparse

from traxel.cli.commands.saved_run import SavedRun
from traxel.cli.printing import show
from traxel.export.formats import FORMATS, choose_format
from traxel.inference.run_kinds import is_custom
from traxel.inference.trained import export_weights


def run_export(flags: argparse.Namespace) -> None:
    format = choose_format(flags.to, flags.format)
    run = SavedRun(flags, takes_weights_alone=format == "safetensors")
    to = flags.to or f"{run.name}_{run.checkpoint.step}{FORMATS[format].suffixes[0]}"
    if is_custom(run.checkpoint):
        export_weights(run.checkpoint, to, flags.overwrite)
    else:
        run.use(lambda trained: trained.export(to, format, overwrite=flags.overwrite))
    show(f"Wrote step {run.checkpoint.step:,} of {flags.run} to {to}.")
