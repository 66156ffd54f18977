"""`traxel train` and `traxel train-rl`."""

import argparse
import contextlib
import time

from traxel import imports
from traxel.cli import registry, terminal
from traxel.cli.cluster import on_hosts
from traxel.cli.configured_group import ConfiguredGroup
from traxel.cli.configured_run import ConfiguredRun, read_run_config
from traxel.results.groups import read_group
from traxel.settings.checks import path_or_url


def run_training(flags: argparse.Namespace) -> None:
    start_time, entry_point = time.monotonic(), flags.command.replace("-", "_")
    with on_hosts(flags):
        imports.import_modules(flags.imports)
        flags.config = [*(f"import {name}" for name in flags.imports), *flags.config]  # For config.gin and the workers.
        output_dir = path_or_url("--output_dir", flags.output_dir)
        registry.register_all()
        group = read_group(output_dir)
        if group or flags.n_seeds is not None or flags.sweep:
            ConfiguredGroup(entry_point, output_dir, flags, group).run()
            return
        config = read_run_config(entry_point, output_dir, flags.config_file, flags.config)
        with contextlib.closing(ConfiguredRun(config, entry_point)) as run:
            trainer = run.run(output_dir)
        run.report_uncalled(trainer)
        terminal.show_summary(trainer, time.monotonic() - start_time)
