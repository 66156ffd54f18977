"""Carries arrays out of a traced function, from any depth of loops, without a change to what it takes or returns.

Outside `capturing` nothing here leaves a mark on a trace, so training runs the same program with it and without.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace, take_current_trace

GRADIENTS = "gradients"
SOWN = "sown"


class Key(NamedTuple):
    """Tells apart the sets of arrays that a function offers. It can be sorted, as the keys of a pytree must."""

    kind: str
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]


class Captured(NamedTuple):
    """The first arrays that were offered under a key. They are zeros unless that code `has_run`."""

    has_run: Any
    arrays: list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Scope:
    trace: Any
    refs: dict[Key, Captured]
    prefix: str = ""


# It is part of the key of JAX's caches, so an inner `jax.jit` never mixes up its two traces.
_scope = jax.make_user_context(default_value=None)


def capturing(function: Callable[..., Any]) -> Callable[..., dict[Key, Captured]]:
    """Returns a function for `jax.jit` that drops the results of this one, and gives what it has offered."""

    def capture(*args: Any) -> dict[Key, Captured]:
        with take_current_trace() as trace:
            scope = _Scope(trace, {})
        with _scope(scope):
            function(*args)
        return {key: Captured(flag[...], [ref[...] for ref in refs]) for key, (flag, refs) in scope.refs.items()}

    return capture


def is_capturing() -> bool:
    return _scope.value is not None


@contextlib.contextmanager
def under(name: str) -> Iterator[None]:
    """Puts "name/" before the names of what is offered inside."""
    scope = _scope.value
    with _scope(dataclasses.replace(scope, prefix=f"{scope.prefix}{name}/")) if scope else contextlib.nullcontext():
        yield


def offer(kind: str, by_name: Mapping[str, Any]) -> None:
    """Call it only if `is_capturing`. Of all the times that a loop gets here, the first is kept.

    JAX refuses it under `jax.vmap`.
    """
    scope, arrays = _scope.value, jax.lax.stop_gradient([jnp.asarray(each) for each in by_name.values()])
    names = tuple(scope.prefix + name for name in by_name)
    key = Key(kind, names, tuple(array.shape for array in arrays), tuple(array.dtype.name for array in arrays))
    if key not in scope.refs:
        with set_current_trace(scope.trace):  # There they outlive every loop.
            zeros = [jax.new_ref(jnp.zeros(array.shape, array.dtype)) for array in arrays]
            scope.refs[key] = Captured(jax.new_ref(jnp.zeros((), bool)), zeros)
    has_run, refs = scope.refs[key]
    for ref, array in zip(refs, arrays, strict=True):
        ref[...] = jnp.where(has_run[...], ref[...], array)
    has_run[...] = True
