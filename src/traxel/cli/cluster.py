"""Joins the other hosts of a run, if the flags ask for that."""

import argparse
import contextlib
import io
import os
import re
import signal
import socket
import traceback
from collections.abc import Iterator

import jax
from jax._src.clusters import ClusterEnv

from traxel.cli.printing import flush, show
from traxel.errors import TraxelError, UsageError, summarize
from traxel.settings import checks
from traxel.trainer.distributed import hosts

_HEARTBEAT_TIMEOUT_SECONDS = 30
_JOIN_TIMEOUT_SECONDS = 300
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
            show(traceback.format_exc().rstrip(), to_stderr=True)
        lost = f"Another host has failed or is gone ({summarize(error):.200}). Start all again with the same commands."
        show(f"traxel: error on host {hosts.index()}: {lost if has_lost_a_host else error}", to_stderr=True)
        flush()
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
    if address is not None and not (re.fullmatch(r".+:[0-9]{1,5}", address) and 0 < _split(address)[1] < 1 << 16):
        raise UsageError(
            f"--coordinator_address must be host 0's name and a free port, as in node0:5005, but is {address!r}."
        )
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        device_ids = None
        if flags.cluster:
            # JAX would ask by itself, but then listens on every interface, and has no public way to tell the answer.
            address, n_hosts, host_id, device_ids = ClusterEnv.auto_detect_unset_distributed_params(
                address or os.environ.get("JAX_COORDINATOR_ADDRESS"),
                n_hosts,
                host_id,
                None,
                None,
                _JOIN_TIMEOUT_SECONDS,
            )
        bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or address
        if host_id == 0 and bind_address:
            _check_can_listen(bind_address)
        jax.distributed.initialize(
            address,
            n_hosts,
            host_id,
            None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else device_ids,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOIN_TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            coordinator_bind_address=bind_address,
        )
    except UsageError:
        raise
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot join the other hosts ({summarize(error)}). Check the flags and the launcher."
        ) from error
    signal.signal(signal.SIGTERM, on_termination)  # JAX's own handler would swallow one that comes before training.
    hosts.wait_for_all()  # The first exchange has a short time limit, so it comes before any host can be held up.
    if address and bind_address:
        hosts.open_relay(_split(bind_address)[0], _split(address)[0])


def _check_can_listen(address: str) -> None:
    """JAX's own server crashes the process if it cannot."""
    try:
        family, *_, place = socket.getaddrinfo(*_split(address), type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except OSError as error:
        raise UsageError(
            f"Host 0 cannot listen on {address} ({error.strerror}). Give an address of this machine and a free port. "
            "If the others reach it by way of another address, set JAX_COORDINATOR_BIND_ADDRESS to its own."
        ) from error


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
