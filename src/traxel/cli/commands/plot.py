"""`traxel plot`."""

import argparse

from traxel.cli.printing import show
from traxel.results.plotting import plot_runs


def run_plot(flags: argparse.Namespace) -> None:
    options = {name: getattr(flags, name) for name in ("labels", "x_axis", "overwrite")}
    plot_runs(flags.runs, flags.to, flags.tag, flags.smoothing, **options)
    show(f"Wrote {flags.to}.")
