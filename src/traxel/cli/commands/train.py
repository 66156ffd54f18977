"""`traxel train` and `traxel train-rl`."""

import argparse
import contextlib
import time

from traxel.cli import terminal
from traxel.cli.cluster import on_hosts
from traxel.cli.configured_group import ConfiguredGroup
from traxel.cli.configured_run import ConfiguredRun, prepare, read_run_config
from traxel.results.groups import read_group


def run_training(flags: argparse.Namespace) -> None:
    start_time, entry_point = time.monotonic(), flags.command.replace("-", "_")
    with on_hosts(flags):
        output_dir = prepare(flags)
        group = read_group(output_dir)
        if group or flags.n_seeds is not None or flags.sweep:
            ConfiguredGroup(entry_point, output_dir, flags, group).run()
            return
        config = read_run_config(entry_point, output_dir, flags.config_file, flags.config)
        with contextlib.closing(ConfiguredRun(config, entry_point)) as run:
            trainer = run.run(output_dir)
        run.report_uncalled(trainer)
        terminal.show_summary(trainer, time.monotonic() - start_time)
