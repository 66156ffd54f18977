"""Options for XLA."""

import functools
import os

import jax

_YNN_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"


@functools.cache
def small_network_options() -> dict[str, str] | None:
    """Returns compiler options for many small updates in a loop, where YNNPACK's set-up outweighs its gain.

    The flag is experimental, so it is tried first. The user's own XLA_FLAGS win.
    """
    if jax.default_backend() != "cpu" or _YNN_FUSIONS in os.environ.get("XLA_FLAGS", ""):
        return None
    options = {_YNN_FUSIONS: ""}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options
