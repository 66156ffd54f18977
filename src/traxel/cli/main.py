"""The `traxel` command. It imports JAX only once a command needs it, so that `--help` is instant."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence

from traxel.cli import shipped
from traxel.errors import TraxelError, UsageError

_TRAINING_COMMANDS = {
    "train": "train a model on labelled data",
    "train-rl": "train a policy by reinforcement",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 for a run that failed."""
    flags = _make_parser().parse_args(argv)
    if flags.command == "configs":
        print(shipped.listing())
        return 0
    # A trainer holds back the first Ctrl-C to save. Any other must end the program even inside XLA.
    handles_interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if handles_interrupts:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        from traxel.cli.training import run_training

        run_training(flags)
    except TraxelError as error:
        if flags.debug:
            traceback.print_exc()
        print(f"traxel: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        if handles_interrupts:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="traxel", description="Trains JAX models from gin configs. The same command again resumes."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in _TRAINING_COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)
        command.add_argument(
            "--output_dir",
            required=True,
            metavar="DIR",
            help="the run's folder; if it holds a run, that resumes",
        )
        command.add_argument(
            "--config_file",
            action="append",
            default=[],
            metavar="FILE",
            help="a gin file or a shipped config's name; repeatable; by default the folder's own config.gin",
        )
        command.add_argument(
            "--config",
            action="append",
            default=[],
            metavar="BINDING",
            help=f"a binding such as {name.replace('-', '_')}.steps=1000; repeatable; applied after the files",
        )
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    commands.add_parser("configs", help="list the shipped configs")
    return parser
