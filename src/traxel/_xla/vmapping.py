"""Makes one function for vmapped runs, of several that differ only in their numbers.

Each is traced, and the traces are compared. Where they agree but for a number, that becomes an argument. So any
setting that sets no shape can vary, in a schedule, an optimizer or an environment too, and no algorithm need know.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from traxel.models.model import Tree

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


class SharedProgram(NamedTuple):
    """All that a vmapped program depends on. It serves any runs whose other numbers are these.

    Attributes:
      constants: The bytes of each of a trace's numbers, or None for one that is an argument.
    """

    outline: Hashable
    n_runs: int
    constants: tuple[bytes | None, ...]

    @classmethod
    def of(cls, traces: Sequence[Trace], varying: Collection[int] = ()) -> Self:
        """Takes a trace for each run, all of one outline, and the places of numbers to leave open though they agree."""
        columns = [set(map(_as_bytes, column)) for column in zip(*(trace.numbers for trace in traces), strict=True)]
        constants = (None if at in varying or len(column) > 1 else column.pop() for at, column in enumerate(columns))
        return cls(traces[0].outline, len(traces), tuple(constants))

    @property
    def varying(self) -> list[int]:
        return [at for at, constant in enumerate(self.constants) if constant is None]

    def numbers(self, traces: Sequence[Trace]) -> list[Any]:
        return [np.stack([trace.numbers[at] for trace in traces]) for at in self.varying]

    def function(self, trace: Trace) -> Callable[[list[Any], list[list[Any]]], list[list[Any]]]:
        """It maps `numbers` and each run's leaves to the leaves of each run's results."""

        def one_run(numbers: list[Any], *leaves: Any) -> list[Any]:
            return _evaluate(trace.closed, dict(zip(self.varying, numbers, strict=True)), 0, *leaves)

        def epoch_of_every_run(numbers: list[Any], runs: list[list[Any]]) -> list[list[Any]]:
            results = jax.vmap(one_run)(numbers, *map(jnp.stack, zip(*runs, strict=True)))
            return [[leaf[run] for leaf in results] for run in range(self.n_runs)]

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


def _bodies_of(equation: Any) -> list[Any]:
    parts = [equation.params[key] for key in _BODIES.get(equation.primitive.name, ())]
    return [body for part in parts for body in (part if type(part) is tuple else [part])]


def _count_numbers(part: Any) -> int:
    jaxpr = getattr(part, "jaxpr", part)
    inner = sum(sum(map(_is_number, each.invars)) + sum(map(_count_numbers, _bodies_of(each))) for each in jaxpr.eqns)
    return inner + sum(map(_is_number, jaxpr.outvars))


def _evaluate(part: Any, numbers: Mapping[int, Any], first: int, *arguments: Any) -> list[Any]:
    """Puts `numbers` in the places that `_outline` gave them, of which this function's begin at `first`."""
    jaxpr, at = getattr(part, "jaxpr", part), first
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(part, "consts", ()), *arguments], strict=True))

    def read(atom: Any) -> Any:
        nonlocal at
        if not _is_number(atom):
            return atom.val if isinstance(atom, Literal) else values[atom]
        at += 1
        return numbers.get(at - 1, atom.val)

    for equation in jaxpr.eqns:
        inputs, start, bodies = list(map(read, equation.invars)), at, []
        for body in _bodies_of(equation):
            bodies.append(functools.partial(_evaluate, body, numbers, at))
            at += _count_numbers(body)
        if any(start <= place < at for place in numbers):
            results = _enter(equation, bodies, inputs)
        else:
            with equation.ctx.manager:
                results = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
            results = results if equation.primitive.multiple_results else [results]
        values |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _enter(equation: Any, bodies: Sequence[Callable[..., list[Any]]], inputs: list[Any]) -> list[Any]:
    """Builds the operation anew round these bodies, which JAX then lets reach the numbers."""
    options = equation.params
    match equation.primitive.name:
        case "cond":
            return jax.lax.switch(inputs[0], bodies, *inputs[1:])
        case "while":
            of_test, of_body, carry = _split(inputs, options["cond_nconsts"], options["body_nconsts"])
            return jax.lax.while_loop(lambda x: bodies[0](*of_test, *x)[0], lambda x: bodies[1](*of_body, *x), carry)
        case "scan":
            sizes = map(len, options["ft_in"].unpack()[:2]) if "ft_in" in options else None  # From JAX 0.11 on.
            shared, carry, sequences = _split(inputs, *(sizes or (options["num_consts"], options["num_carry"])))

            def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
                results = bodies[0](*shared, *carry, *rows)
                return results[: len(carry)], results[len(carry) :]

            settings = {name: options[name] for name in ("length", "reverse", "unroll")}
            return [leaf for part in jax.lax.scan(step, carry, sequences, **settings) for leaf in part]
    return bodies[0](*inputs)


def _split(items: list[Any], n_first: int, n_second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return items[:n_first], items[n_first : n_first + n_second], items[n_first + n_second :]
