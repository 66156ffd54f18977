"""Keeps a convolution's gradient quick inside a compiled loop on a CPU.

XLA's CPU library takes convolutions in one layout only, and a gradient has others. Outside a loop XLA transposes them.
Inside one it does not, and runs plain code that is ten times slower. So here the traced function is rewritten.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from traxel.models.contract import Tree


def with_quick_convolutions(function: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    if jax.default_backend() != "cpu":
        return function

    def rewritten(argument: Tree) -> Tree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        results = jaxpr_as_fun(_rewrite(traced))(*jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewrite(part: Any) -> Any:
    """Takes a traced function, or any parameter of an operation, which may hold such functions."""
    if type(part) is tuple:
        return tuple(map(_rewrite, part))
    if not hasattr(part, "eqns"):
        return part
    if getattr(part, "jaxpr", part) is not part:
        return part.replace(jaxpr=_rewrite(part.jaxpr))
    return part.replace(eqns=list(map(_rewrite_equation, part.eqns)))


def _rewrite_equation(equation: Any) -> Any:
    if equation.primitive is not lax.conv_general_dilated_p:
        return equation.replace(params={name: _rewrite(value) for name, value in equation.params.items()})
    convolve = jax.jit(functools.partial(_in_the_quick_layout, equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(variable.aval for variable in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _in_the_quick_layout(parameters: dict[str, Any], inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """The layout is NHWC with an HWIO kernel. The barriers stop XLA from folding the transposes back in."""
    (batch, channel, *space), (outer, inner, *window), output = parameters["dimension_numbers"]
    last, axes = len(space) + 1, tuple(range(len(space)))
    channels_last = (0, last, *(axis + 1 for axis in axes))
    quick = lax.ConvDimensionNumbers(channels_last, (last, last - 1, *axes), channels_last)
    if parameters["dimension_numbers"] == quick:
        return lax.conv_general_dilated_p.bind(inputs, kernel, **parameters)
    operands = lax.optimization_barrier(
        (inputs.transpose(batch, *space, channel), kernel.transpose(*window, inner, outer))
    )
    result = lax.conv_general_dilated_p.bind(*operands, **parameters | {"dimension_numbers": quick})
    return lax.optimization_barrier(result).transpose(np.argsort([output[0], *output[2:], output[1]]).tolist())
