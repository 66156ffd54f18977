"""The processes of one run. Each function that exchanges anything must be called by all of them, in one order."""

import os
import pickle
from pathlib import Path
from typing import Any, TypeVar

import jax
import jaxlib
import numpy as np
from jax.experimental import multihost_utils

from traxel._xla.switch import is_plain_jax
from traxel.models.model import Tree
from traxel.trainer.distributed import relay

Value = TypeVar("Value")

_LENGTH_BYTES, _MOST_SMALL_BYTES = 8, 1 << 14
_CPU_INFO = Path("/proc/cpuinfo")
_OF_THE_MODEL = ("model", "cache size", "flags", "CPU part", "Features")

_relay: relay.Relay | None = None  # One for the process, as JAX's own connection is.


def count() -> int:
    return jax.process_count()


def index() -> int:
    return jax.process_index()


def is_chief() -> bool:
    return index() == 0


def own_rows(n_rows: int) -> slice:
    share = n_rows // count()
    return slice(index() * share, (index() + 1) * share)


def open_relay(listen_on: str, chief_name: str) -> None:
    """From now on, small values go the quick way if there is one."""
    global _relay
    if count() > 1:
        _relay = relay.open_relay(index(), listen_on, chief_name, gather)


def gather(value: Value) -> list[Value]:
    """Returns every host's value, the chief's first."""
    if count() == 1:
        return [value]
    pickled = pickle.dumps(value)
    data = len(pickled).to_bytes(_LENGTH_BYTES, "little") + pickled
    start = data[:_MOST_SMALL_BYTES]
    rows = _relay.gather(start) if _relay else _all_gather(start, _MOST_SMALL_BYTES)
    longest = _LENGTH_BYTES + max(int.from_bytes(row[:_LENGTH_BYTES], "little") for row in rows)
    if longest > _MOST_SMALL_BYTES:
        rows = _all_gather(data, 1 << longest.bit_length())  # Each length compiles once, so there are few.
    return [pickle.loads(row[_LENGTH_BYTES:]) for row in rows]


def _all_gather(data: bytes, length: int) -> list[bytes]:
    """A pickle ends by itself, so padding does no harm."""
    padded = np.frombuffer(data.ljust(length), np.uint8)
    return [row.tobytes() for row in multihost_utils.process_allgather(padded)]


def have_like_processors() -> bool:
    """Whether all compute on CPUs that round alike. The model, the cores and the compiler's flags have a say."""
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() and jax.default_backend() == "cpu" else []
    model = {line for line in lines if line.startswith(_OF_THE_MODEL)}
    versions = jax.__version__, jaxlib.__version__
    own = model and (model, len(os.sched_getaffinity(0)), os.environ.get("XLA_FLAGS"), versions, is_plain_jax())
    return all(each and each == own for each in gather(own))


def any_says(*flags: bool) -> list[bool]:
    return [any(votes) for votes in zip(*gather(flags), strict=True)]


def wait_for_all() -> None:
    any_says(False)


def fetch(tree: Tree) -> Tree:
    """As `jax.device_get`, also for arrays of which other hosts hold a part."""

    def whole(leaf: Any) -> Any:
        is_spread = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable and not leaf.is_fully_replicated
        return multihost_utils.process_allgather(leaf, tiled=True) if is_spread else leaf

    return jax.device_get(jax.tree.map(whole, tree))
