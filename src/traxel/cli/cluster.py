"""Joins the other hosts of a run, if the flags ask for that."""

import argparse
import contextlib
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator

import jax

from traxel.cli.printing import show
from traxel.errors import TraxelError, UsageError, summarize
from traxel.settings import checks
from traxel.trainer import hosts

_HEARTBEAT_TIMEOUT_SECONDS = 30
_CONNECTION_TROUBLE = re.compile("gloo|nccl|connection (closed|reset)|coordination", re.IGNORECASE)


@contextlib.contextmanager
def on_hosts(flags: argparse.Namespace) -> Iterator[None]:
    """Only the chief prints its progress. A host that fails leaves at once, which the others notice."""
    given = [flags.coordinator_address, flags.n_hosts, flags.host_id]
    if given == [None] * 3 and not flags.cluster:
        yield
        return
    _join(flags, has_all=None not in given)
    try:
        with contextlib.nullcontext() if hosts.is_chief() else contextlib.redirect_stdout(io.StringIO()):
            yield
    except Exception as error:
        has_lost_a_host = not isinstance(error, TraxelError) and _CONNECTION_TROUBLE.search(str(error))
        if flags.debug or not (has_lost_a_host or isinstance(error, TraxelError)):
            traceback.print_exc()
        lost = f"Another host has failed or is gone ({summarize(error):.200}). Start all again with the same commands."
        show(f"traxel: error on host {hosts.index()}: {lost if has_lost_a_host else error}", to_stderr=True)
        sys.stdout.flush()
        os._exit(2 if isinstance(error, UsageError) else 1)  # An ordinary exit would wait for the others.


def _join(flags: argparse.Namespace, has_all: bool) -> None:
    if not has_all and not flags.cluster:
        raise UsageError(
            "Give all of --coordinator_address, --n_hosts and --host_id, or --cluster to ask the launcher."
        )
    n_hosts = checks.optional(checks.check_count)("--n_hosts", flags.n_hosts)
    host_id = checks.optional(checks.check_natural)("--host_id", flags.host_id)
    if n_hosts and host_id and host_id >= n_hosts:
        raise UsageError(f"--host_id is {host_id}, but hosts count from 0 to {n_hosts - 1}.")
    address = flags.coordinator_address
    if address and not re.fullmatch(r".+:[0-9]{1,5}", address):
        raise UsageError(
            f"--coordinator_address must be host 0's name and a free port, as in node0:5005, but is {address!r}."
        )
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            address,
            n_hosts,
            host_id,
            cluster_detection_method=None if flags.cluster else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            coordinator_bind_address=address if address and address.startswith(("127.", "localhost:")) else None,
        )
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot join the other hosts ({summarize(error)}). Check the flags and the launcher."
        ) from error
    signal.signal(signal.SIGTERM, on_termination)  # JAX's own handler would swallow one that comes before training.
    hosts.wait_for_all()  # The first exchange has a short time limit, so it comes before any host can be held up.
