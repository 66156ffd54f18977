"""Rewrites a traced gradient into forms that XLA runs faster on a CPU. Only the rounding changes.

The rules work on the trace, so they serve any network, the user's own included.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from traxel._xla.switch import is_plain_jax
from traxel.models.model import Tree

Replacement = Callable[..., jax.Array]

_NARROW = 4
_LEAST_ROWS_FOR_A_PRODUCT = 2048


def rewritten_for_cpu(function: Callable[[Tree], Tree], is_looped: bool) -> Callable[[Tree], Tree]:
    """`is_looped` says that it runs inside a compiled loop."""
    if is_plain_jax() or jax.default_backend() != "cpu" or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return function
    rules = {lax.dot_general_p: _narrow_product, lax.reduce_sum_p: _sum_of_rows}
    if is_looped:
        rules[lax.conv_general_dilated_p] = _convolution

    def rewritten(argument: Tree) -> Tree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        results = jaxpr_as_fun(_rewrite(traced, rules))(*jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewrite(part: Any, rules: Any) -> Any:
    """Takes a traced function, or any parameter of an operation, which may hold such functions."""
    if type(part) is tuple:
        return tuple(_rewrite(each, rules) for each in part)
    if not hasattr(part, "eqns"):
        return part
    if getattr(part, "jaxpr", part) is not part:
        return part.replace(jaxpr=_rewrite(part.jaxpr, rules))
    return part.replace(eqns=[_rewrite_equation(equation, rules) for equation in part.eqns])


def _rewrite_equation(equation: Any, rules: Any) -> Any:
    operands = [variable.aval for variable in equation.invars]
    replacement = equation.primitive in rules and rules[equation.primitive](equation.params, *operands)
    if not replacement:
        return equation.replace(params={name: _rewrite(value, rules) for name, value in equation.params.items()})
    (call,) = jax.make_jaxpr(jax.jit(replacement))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _narrow_product(parameters: Any, left: Any, right: Any) -> Replacement | None:
    """A first or last layer has a side of a few numbers, for which setting up a matrix product outweighs the work."""
    (left_axes, right_axes), (batch_axes, _) = parameters["dimension_numbers"]
    is_float32 = left.dtype == right.dtype == np.float32 and parameters["preferred_element_type"] in (None, np.float32)
    if not is_float32 or batch_axes or (left.ndim, right.ndim, len(left_axes)) != (2, 2, 1):
        return None
    (left_axis,), (right_axis,) = left_axes, right_axes

    def sum_of_outer_products(x: jax.Array, y: jax.Array) -> jax.Array:
        pairs = zip(jnp.unstack(x, axis=left_axis), jnp.unstack(y, axis=right_axis), strict=True)
        return functools.reduce(jnp.add, (column[:, None] * row[None] for column, row in pairs))

    def row_by_row(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.stack([lax.optimization_barrier(column) @ y for column in jnp.unstack(x, axis=1)])

    if 0 < left.shape[left_axis] <= _NARROW:
        return sum_of_outer_products
    return row_by_row if left_axis == right_axis == 0 and 0 < left.shape[1] <= _NARROW // 2 else None


def _sum_of_rows(parameters: Any, table: Any) -> Replacement | None:
    """A bias's gradient sums over the leading axes, which is quicker as a product with ones."""
    n_axes = len(parameters["axes"])
    n_rows, shape = math.prod(table.shape[:n_axes]), table.shape[n_axes:]
    is_leading = tuple(parameters["axes"]) == tuple(range(n_axes))
    if table.dtype != np.float32 or not (is_leading and shape and table.size) or n_rows < _LEAST_ROWS_FOR_A_PRODUCT:
        return None
    return lambda x: (lax.optimization_barrier(jnp.ones((1, n_rows), x.dtype)) @ x.reshape(n_rows, -1)).reshape(shape)


def _convolution(parameters: Any, inputs: Any, kernel: Any) -> Replacement | None:
    """XLA's library takes only NHWC with an HWIO kernel, and a gradient has other layouts.

    Outside a loop XLA transposes them. Inside one it does not, and runs plain code that is ten times slower.
    """
    (batch, channel, *space), (outer, inner, *window), output = parameters["dimension_numbers"]
    last, axes = len(space) + 1, tuple(range(len(space)))
    channels_last = (0, last, *(axis + 1 for axis in axes))
    quick = lax.ConvDimensionNumbers(channels_last, (last, last - 1, *axes), channels_last)

    def convolve(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        # The barriers stop XLA from folding the transposes back in.
        operands = inputs.transpose(batch, *space, channel), kernel.transpose(*window, inner, outer)
        options = parameters | {"dimension_numbers": quick}
        result = lax.conv_general_dilated_p.bind(*lax.optimization_barrier(operands), **options)
        return lax.optimization_barrier(result).transpose(np.argsort([output[0], *output[2:], output[1]]).tolist())

    return None if parameters["dimension_numbers"] == quick else convolve
