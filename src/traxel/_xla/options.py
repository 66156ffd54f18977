"""How XLA is set up on a CPU. Whatever the user has set through environment variables wins."""

import functools
import os

import jax

from traxel._xla.switch import is_plain_jax

Options = dict[str, str | int]

_YNN_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
_FIRST_JAX_WITH_QUICK_YNN = (0, 11)


def small_network_options() -> Options:
    """Returns compiler options for many small updates in a loop, where YNNPACK's set-up outweighs its gain."""
    return _code_options() | _usable(_YNN_FUSIONS, "")


def tiny_network_options() -> Options:
    """The same for updates so small that handing work to another thread takes longer than doing it."""
    one_thread = _usable("xla_cpu_multi_thread_eigen", False)
    return small_network_options() | one_thread | _usable("xla_disable_hlo_passes", "cpu-parallel-task-assigner")


def run_once_options() -> Options:
    """For a small program that takes longer to optimize than to run."""
    return _usable("xla_backend_optimization_level", 0)


def large_network_options() -> Options:
    """An older YNNPACK is the slower for convolutions and attention too."""
    return small_network_options() if jax.__version_info__ < _FIRST_JAX_WITH_QUICK_YNN else _code_options()


def _code_options() -> Options:
    """XLA vectorizes its loops before LLVM sees them, so LLVM's higher levels only take time. By default it leaves
    half of a 512-bit register unused."""
    return _usable("xla_backend_optimization_level", 1) | _usable("xla_cpu_prefer_vector_width", 512)


def is_tuning() -> bool:
    return not is_plain_jax() and jax.default_backend() == "cpu"


def _usable(flag: str, value: str | int) -> Options:
    is_ours_to_set = is_tuning() and flag not in os.environ.get("XLA_FLAGS", "")
    return {flag: value} if is_ours_to_set and _is_known(flag, value) else {}


@functools.cache
def _is_known(flag: str, value: str | int) -> bool:
    """Flags come and go between releases, so each is tried first."""
    try:
        jax.jit(lambda: 0, compiler_options={flag: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
