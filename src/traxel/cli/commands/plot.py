"""`traxel plot`."""

import argparse

from traxel.cli.printing import show
from traxel.results.plotting import plot_runs


def run_plot(flags: argparse.Namespace) -> None:
    plot_runs(flags.runs, flags.to, flags.tag, flags.smoothing, overwrite=flags.overwrite)
    show(f"Wrote {flags.to}.")
