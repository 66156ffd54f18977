"""How much memory a traced call takes."""

import jax

from traxel._xla.switch import is_plain_jax


def bytes_needed(traced: jax.stages.Traced, n_bytes_free: int) -> int:
    """Returns the compiler's figure; or, to spare compiling, the size of all the call's values if even that fits."""
    if not is_plain_jax():
        values = (variable.aval for equation in traced.jaxpr.eqns for variable in equation.outvars)
        n_bytes = sum(value.size * value.dtype.itemsize for value in values if hasattr(value, "dtype"))
        if n_bytes <= n_bytes_free:
            return n_bytes
    needs = traced.lower().compile().memory_analysis()
    return needs.argument_size_in_bytes + needs.temp_size_in_bytes
