"""Runs a small JAX function in NumPy.

A call into JAX costs more than all the arithmetic of a small policy, and playing a host environment takes one
at every step. So the function is traced once, and its operations are replayed as NumPy calls.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from traxel._xla.numpy_operations import numpy_operation
from traxel._xla.switch import is_plain_jax
from traxel.models.model import Tree

MAX_WORK = 1 << 18
"""Beyond this many multiplications and array entries in a call, XLA is the faster."""

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Equation(NamedTuple):
    """A traced operation, with its inputs and outputs as indices into a list of values."""

    traced: Any
    inputs: list[int]
    outputs: list[int]


class _Step(NamedTuple):
    operation: Callable[..., Any]
    inputs: list[int]
    output: int


class NumpyProgram:
    """`function(fixed, *arguments)`, for `fixed` that changes seldom and arguments of unchanging shapes.

    Attributes:
      is_usable: False if the function is too large or has an operation with no NumPy form here, and in plain JAX.
    """

    def __init__(self, function: Callable[..., Tree], fixed: Tree, *arguments: Tree) -> None:
        self.is_usable = False
        if is_plain_jax():
            return
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(fixed, *arguments)
        self._result_structure: Any = jax.tree.structure(shapes)
        self._n_fixed, self._n_inputs = len(jax.tree.leaves(fixed)), len(traced.jaxpr.invars)
        self._values: list[Any] = [None] * self._n_inputs
        equations: list[_Equation] = []
        self._results = self._inline(traced, range(self._n_inputs), equations)

        self._once: list[_Step] = []
        self._each_call: list[_Step] = []
        varying, work = set(range(self._n_fixed, self._n_inputs)), 0
        for equation, position in reversed(list(_needed_for(self._results, equations))):
            step = _Step(numpy_operation(equation.traced, position), equation.inputs, equation.outputs[position])
            if varying.isdisjoint(step.inputs):
                self._once.append(step)
            else:
                self._each_call.append(step)
                varying.add(step.output)
                work += _work(equation.traced, position)
        has_all = all(step.operation is not NotImplemented for step in self._once + self._each_call)
        self.is_usable = has_all and work <= MAX_WORK

    def bind(self, fixed: Tree) -> Callable[..., Tree]:
        """Does the work that depends on `fixed` alone, and returns a function of the other arguments."""
        values = list(self._values)
        values[: self._n_fixed] = [np.array(leaf) for leaf in jax.tree_util.tree_leaves(fixed)]
        _run(self._once, values)
        return functools.partial(self._call, values)

    def _call(self, bound: list[Any], *arguments: Tree) -> Tree:
        values = bound.copy()  # Several threads may be calling.
        values[self._n_fixed : self._n_inputs] = jax.tree_util.tree_leaves(arguments)
        _run(self._each_call, values)
        return self._result_structure.unflatten([values[index] for index in self._results])

    def _inline(self, closed: Any, inputs: Sequence[int], equations: list[_Equation]) -> list[int]:
        """Appends a traced function's operations, those of nested calls too. Returns its outputs."""
        indices = dict(zip(closed.jaxpr.invars, inputs, strict=True))
        indices |= {var: self._add(value) for var, value in zip(closed.jaxpr.constvars, closed.consts, strict=True)}

        def index_of(atom: Any) -> int:
            dtype = atom.aval.dtype
            return self._add(np.asarray(atom.val, dtype)) if isinstance(atom, Literal) else indices[atom]

        for traced in closed.jaxpr.eqns:
            operands = [index_of(atom) for atom in traced.invars]
            if traced.primitive.name in _CALLS:
                outputs = self._inline(traced.params[_CALLS[traced.primitive.name]], operands, equations)
            elif _changes_nothing(traced):
                outputs = operands
            else:
                outputs = [self._add(None) for _ in traced.outvars]
                equations.append(_Equation(traced, operands, outputs))
            indices |= zip(traced.outvars, outputs, strict=True)
        return [index_of(atom) for atom in closed.jaxpr.outvars]

    def _add(self, value: Any) -> int:
        is_plain = value is not None and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
        self._values.append(np.asarray(value) if is_plain else None)
        return len(self._values) - 1


class Quickest:
    """Runs `function(fixed, *arguments)` in NumPy if that can be, and else compiled. A new `fixed` traces nothing."""

    def __init__(self, function: Callable[..., Tree]) -> None:
        self._function, self._compiled = function, jax.jit(function)
        self._program: NumpyProgram | None = None

    def bind(self, fixed: Tree, *arguments: Tree) -> Callable[..., Tree]:
        """Returns a function of arguments like these, whose shapes must be the same each time."""
        self._program = self._program or NumpyProgram(self._function, fixed, *arguments)
        return self._program.bind(fixed) if self._program.is_usable else functools.partial(self._compiled, fixed)


def _changes_nothing(traced: Any) -> bool:
    if traced.primitive.name not in ("concatenate", "convert_element_type", "reshape") or len(traced.invars) != 1:
        return False
    before, after = traced.invars[0].aval, traced.outvars[0].aval
    return (before.shape, before.dtype) == (after.shape, after.dtype) and not traced.params.get("dimensions")


def _needed_for(results: Sequence[int], equations: Sequence[_Equation]) -> Iterator[tuple[_Equation, int]]:
    """Yields, last first, each equation with the position of an output that the results depend on."""
    needed = set(results)
    for equation in reversed(equations):
        for position, output in enumerate(equation.outputs):
            if output in needed:
                needed.update(equation.inputs)
                yield equation, position


def _work(traced: Any, position: int) -> int:
    n_entries = math.prod(traced.outvars[position].aval.shape)
    return n_entries * traced.invars[0].aval.shape[-1] if traced.primitive.name == "dot_general" else n_entries


@np.errstate(all="ignore")  # JAX does not warn of overflow either.
def _run(steps: Sequence[_Step], values: list[Any]) -> None:
    for operation, inputs, output in steps:
        values[output] = operation(*map(values.__getitem__, inputs))
