"""The `traxel` command. It imports JAX only once a command needs it, so that `--help` is instant."""

import argparse
import contextlib
import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from traxel.cli import printing, shipped
from traxel.cli.flags import make_parser
from traxel.errors import TraxelError, UsageError

_COMMANDS = {
    "train": ("train", "run_training"),
    "train-rl": ("train", "run_training"),
    "tune": ("tune", "run_tune"),
    "evaluate": ("evaluate", "run_evaluate"),
    "record": ("evaluate", "run_record"),
    "sample": ("sample", "run_sample"),
    "inspect": ("inspect", "run_inspect"),
    "plot": ("plot", "run_plot"),
    "compare": ("compare", "run_compare"),
    "export": ("export", "run_export"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 for a run that failed."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, and the next file to be opened would take its place.
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    try:
        return _status_of(make_parser().parse_args(argv))
    finally:
        printing.flush()


def _status_of(flags: argparse.Namespace) -> int:
    # A trainer holds back the first Ctrl-C to save. Any other must end the program even inside XLA.
    handles_interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if handles_interrupts:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if flags.command == "configs":
            printing.show_text(shipped.listing())
        else:
            _run(flags)
    except TraxelError as error:
        if flags.debug:
            printing.show(traceback.format_exc().rstrip(), to_stderr=True)
        printing.show(f"traxel: error: {error}", to_stderr=True)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        if handles_interrupts:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    return 0


def _run(flags: argparse.Namespace) -> None:
    module, function = _COMMANDS[flags.command]
    with _importing():
        from traxel.cli import terminal
        from traxel.cli.compilation_cache import use_compilation_cache

        command = getattr(importlib.import_module(f"traxel.cli.commands.{module}"), function)
    with terminal.showing_messages():
        if flags.command not in ("inspect", "plot", "compare"):
            use_compilation_cache()
        command(flags)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Modules live to the end, so each search of them for garbage is in vain, and those add up to most of a second."""
    if "jax" in sys.modules:  # Another program has called `main`, and its objects may yet become garbage.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
