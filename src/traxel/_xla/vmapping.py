"""Makes one function for vmapped runs, of several that differ only in their numbers.

Each is traced, and the traces are compared. Where they agree but for a number, that is looked up by the run. So any
setting that sets no shape can vary, in a schedule, an optimizer or an environment too, and no algorithm need know.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from traxel.models.model import Tree

_AXIS = "run"
# The functions inside an operation that vmap enters. Elsewhere, as in a scatter's, no number can vary by the run.
_BODIES = {
    "closed_call": ("call_jaxpr",),
    "cond": ("branches",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
# Those are new objects in each trace, and nothing is differentiated from here on.
_WITH_DERIVATIVE_RULES = ("custom_jvp_call", "custom_vjp_call")


class Trace:
    """A function, traced for arguments like these.

    Attributes:
      outline: Equal for two traces just if they can share a program.
    """

    def __init__(self, function: Callable[..., Tree], arguments: Sequence[Tree]) -> None:
        self.closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self.result_structure: Any = jax.tree.structure(shapes)
        self.numbers: list[Any] = []
        self.outline = _outline(self.closed, self.numbers)


def side_by_side(traces: Sequence[Trace]) -> Callable[[list[list[Any]]], list[Tree]]:
    """Takes a trace for each run, all of one outline. The function maps each run's leaves to its results."""
    columns = zip(*(trace.numbers for trace in traces), strict=True)
    one_run = jaxpr_as_fun(_with_lookups(traces[0].closed, columns))

    def epoch_of_every_run(runs: list[list[Any]]) -> list[Tree]:
        results = jax.vmap(one_run, axis_name=_AXIS)(*map(jnp.stack, zip(*runs, strict=True)))
        return [trace.result_structure.unflatten([x[run] for x in results]) for run, trace in enumerate(traces)]

    return epoch_of_every_run


def _is_number(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.shape(atom.val)


def _as_bytes(array: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _outline(part: Any, numbers: list[Any]) -> Hashable:
    """Takes a traced function, or any parameter of an operation. Its numbers go into the list, and not the result."""
    if type(part) is tuple:
        return tuple(_outline(each, numbers) for each in part)
    if not hasattr(part, "eqns"):
        return repr(part)
    jaxpr = getattr(part, "jaxpr", part)
    places: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if _is_number(atom):
            numbers.append(np.asarray(atom.val, atom.aval.dtype))
            return atom.aval
        return atom.aval, _as_bytes(atom.val) if isinstance(atom, Literal) else places.setdefault(atom, len(places))

    outline: list[Hashable] = [*map(_as_bytes, getattr(part, "consts", ())), *map(name, jaxpr.constvars)]
    outline += map(name, jaxpr.invars)
    for equation in jaxpr.eqns:
        outline += [equation.primitive, *map(name, equation.invars), *map(name, equation.outvars)]
        bodies = _BODIES.get(equation.primitive.name, ())
        outline += [_outline(equation.params[key], numbers) for key in bodies]
        if equation.primitive.name not in _WITH_DERIVATIVE_RULES:
            fixed: list[Any] = []
            others = tuple(item for item in sorted(equation.params.items()) if item[0] not in bodies)
            outline += [_outline(others, fixed), *map(_as_bytes, fixed)]
    return (*outline, *map(name, jaxpr.outvars))


def _with_lookups(part: Any, columns: Iterator[Sequence[Any]]) -> Any:
    """Meets the numbers in the order in which `_outline` did."""
    if type(part) is tuple:
        return tuple(_with_lookups(each, columns) for each in part)
    if not hasattr(part, "eqns"):
        return part
    if getattr(part, "jaxpr", part) is not part:
        return part.replace(jaxpr=_with_lookups(part.jaxpr, columns))
    equations = []

    def by_run(atom: Any) -> Any:
        column = next(columns) if _is_number(atom) else ()
        if len(set(map(_as_bytes, column))) <= 1:
            return atom
        lookup = _lookup(column)
        equations.extend(lookup.eqns)
        return lookup.outvars[0]

    for equation in part.eqns:
        inputs = list(map(by_run, equation.invars))
        inner = {key: _with_lookups(equation.params[key], columns) for key in _BODIES.get(equation.primitive.name, ())}
        equations.append(equation.replace(invars=inputs, params=equation.params | inner))
    outputs = list(map(by_run, part.outvars))
    return part.replace(eqns=equations, outvars=outputs)


def _lookup(column: Sequence[Any]) -> Any:
    def look_up() -> jax.Array:
        return jax.lax.select_n(jax.lax.axis_index(_AXIS), *(number[()] for number in column))

    return jax.make_jaxpr(look_up, axis_env=[(_AXIS, len(column))])().jaxpr
