"""Real device arrays whose computation does not end until a test lets it."""

import contextlib
import threading

import jax
import numpy as np

_gates = []


def _hold(tree, _):
    is_open, caller, error = _gates[-1]
    if threading.current_thread() is not caller:
        assert is_open.wait(120), "something waited for the arrays"
        if error:
            raise error
    return tree


_held = jax.jit(lambda tree, delay: jax.pure_callback(_hold, tree, tree, delay))
_delay = jax.jit(lambda matrix: (matrix @ matrix)[0, 0])


@contextlib.contextmanager
def arrays(tree, error=None):
    """Yields the pytree as arrays that become ready, or fail, after the block."""
    is_open = threading.Event()
    _gates.append((is_open, threading.current_thread(), error))
    # JAX runs a program with a callback on the caller's thread, unless one of its inputs is still being computed.
    while jax.tree.leaves(held := _held(tree, _delay(np.ones((300, 300), np.float32))))[0].is_ready():
        pass
    try:
        yield held
    finally:
        is_open.set()
