"""How XLA is set up on a CPU. Whatever the user has set through environment variables wins."""

import ctypes
import functools
import os
import platform

import jax

from traxel._xla.switch import is_plain_jax

Options = dict[str, str | int]

_YNN_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
_FIRST_JAX_WITH_QUICK_YNN = (0, 11)

# By their numbers in glibc's malloc.h: M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_SETTINGS = {-1: 256 << 20, -2: 64 << 20, -3: 64 << 20}


def small_network_options() -> Options:
    """Returns compiler options for many small updates in a loop, where YNNPACK's set-up outweighs its gain."""
    return _usable(_YNN_FUSIONS, "")


def tiny_network_options() -> Options:
    """The same for updates so small that handing work to another thread takes longer than doing it."""
    one_thread = _usable("xla_cpu_multi_thread_eigen", False)
    return small_network_options() | one_thread | _usable("xla_disable_hlo_passes", "cpu-parallel-task-assigner")


def run_once_options() -> Options:
    """For a small program that takes longer to optimize than to run."""
    return _usable("xla_backend_optimization_level", 0)


def large_network_options() -> Options:
    """An older YNNPACK is the slower for convolutions and attention too."""
    return small_network_options() if jax.__version_info__ < _FIRST_JAX_WITH_QUICK_YNN else {}


def _is_tuning() -> bool:
    return not is_plain_jax() and jax.default_backend() == "cpu"


def _usable(flag: str, value: str | int) -> Options:
    is_ours_to_set = _is_tuning() and flag not in os.environ.get("XLA_FLAGS", "")
    return {flag: value} if is_ours_to_set and _is_known(flag, value) else {}


@functools.cache
def _is_known(flag: str, value: str | int) -> bool:
    """Flags come and go between releases, so each is tried first."""
    try:
        jax.jit(lambda: 0, compiler_options={flag: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def keep_scratch_memory() -> None:
    """XLA allocates its scratch memory anew in each call, and from 32 MiB on glibc gives that back to the system.

    Touching all those pages again takes a quarter of a small Transformer's update.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if _is_tuning() and platform.libc_ver()[0] == "glibc" and not is_tuned:
        for setting, n_bytes in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, n_bytes)
