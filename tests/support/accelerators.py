"""Lowers the programs that a trainer really runs for a GPU and a TPU, on a machine that has neither."""

import re
from typing import Any, NamedTuple

import jax
import jax.extend

PLATFORMS = ("cuda", "tpu")

# Any other custom call fails, so that one which only a CPU has cannot pass for being unknown here.
CUSTOM_CALLS = {
    "cuda": r"cu(solver|blas)_\w+",
    "tpu": r"Qr|ProductOfElementaryHouseholderReflectors",
}


class Program(NamedTuple):
    traced: Any
    compiler_options: dict
    inputs: list
    outputs: list

    def text_for(self, platform):
        return self.traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def record_programs(monkeypatch):
    """Returns a dict whose values become the programs that Python calls through `jax.jit`, once for each signature."""
    programs, jit = {}, jax.jit

    class Recorded:
        def __init__(self, function, compiler_options=None, **options):
            self._as_given = jit(function, compiler_options=compiler_options, **options)
            # Calls go without the compiler options, which JAX refuses under `eval_shape` of anything but its own jit.
            self._jitted, self._compiler_options = jit(function, **options), compiler_options or {}

        def __getattr__(self, name):
            return getattr(self._as_given, name)

        def __call__(self, *args, **kwargs):
            if jax.extend.core.get_opaque_trace_state() == at_top_level:
                traced = self._jitted.trace(*args, **kwargs)
                shapes = [[each.shape for each in avals] for avals in (traced.jaxpr.in_avals, traced.jaxpr.out_avals)]
                programs.setdefault((self, repr(shapes)), Program(traced, self._compiler_options, *shapes))
            return self._jitted(*args, **kwargs)

    at_top_level = jax.extend.core.get_opaque_trace_state()
    monkeypatch.setattr(jax, "jit", Recorded)
    return programs


def cpu_only_parts(program, platform):
    """Yields whatever in the program the platform lacks, or is there only to suit a CPU."""
    yield from (f"the compiler option {name}" for name in program.compiler_options)
    try:
        text = program.text_for(platform)
    except (NotImplementedError, ValueError) as error:
        yield f"an operation with no lowering: {error}"
        return
    for target in sorted(set(re.findall(r"stablehlo\.custom_call @([\w.]+)", text))):
        if not re.fullmatch(CUSTOM_CALLS[platform], target):
            yield f"the custom call {target}"
    if "cpu_rewrites.py" in text:  # Each operation names the files that traced it.
        yield "the CPU rewrites"
    if platform == "tpu" and re.search(r"[<x]f64>", text):
        yield "float64"
