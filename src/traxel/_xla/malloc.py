"""Fits glibc's allocator to XLA on a CPU. Whatever the user has set through environment variables wins."""

import ctypes
import os
import platform

from traxel._xla.options import is_tuning

# By their numbers in glibc's malloc.h: M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_SETTINGS = {-1: 256 << 20, -2: 64 << 20, -3: 64 << 20}


def keep_scratch_memory() -> None:
    """XLA allocates its scratch memory anew in each call, and from 32 MiB on glibc gives that back to the system.

    Touching all those pages again takes a quarter of a small Transformer's update.
    """
    if _is_ours_to_tune():
        for setting, n_bytes in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, n_bytes)


def release_compiler_memory() -> None:
    """Compiling frees hundreds of megabytes in pieces too small for any array, and glibc would hold them for good."""
    if _is_ours_to_tune():
        ctypes.CDLL(None).malloc_trim(0)


def _is_ours_to_tune() -> bool:
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    return is_tuning() and platform.libc_ver()[0] == "glibc" and not is_tuned
