"""Refuses a size that memory cannot hold, before anything of that size is made."""

import contextlib
import os
from pathlib import Path

from traxel.errors import UsageError


def check_fits_in_memory(what: str, n_bytes: float, fix: str, device_bytes: int | None = None) -> None:
    """Raises a `UsageError` of one line if `n_bytes` is more than there is.

    Args:
      what: The sentence's subject, with the setting and its value: "A batch of batch_size=1,000,000,000".
      n_bytes: The least that it takes, worked out from shapes.
      fix: A whole sentence: "Lower batch_size."
      device_bytes: The accelerators' memory, if it is to lie there and not in the host's.
    """
    room, place = (host_memory(), "this machine has") if device_bytes is None else (device_bytes, "the devices have")
    if n_bytes > room:
        raise UsageError(f"{what} takes {_gigabytes(n_bytes)} GB, and {place} {_gigabytes(room)}. {fix}")


def host_memory() -> int:
    """In bytes. A container may have less than the machine."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def _gigabytes(n_bytes: float) -> str:
    # A product of whole numbers can be too large for a float.
    return f"{n_bytes / 1e9:,.1f}" if n_bytes < 1e24 else "over 1e15"
