"""The recurrent layers that give a policy its memory."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from traxel.models.model import Tree

Gates = Float[Array, "batch gates"]
Hidden = dict[str, Float[Array, "*batch size"]]
"""A layer's state, all zeros at an episode's start. Its `output` is what the heads read."""
Cell = Callable[[Hidden, Gates, Gates], Hidden]


class Carry(NamedTuple):
    """A recurrent policy's: that of its history, and each tower's hidden state."""

    history: Tree
    hidden: dict[str, Hidden]


class RecurrentLayer(abc.ABC):
    """A cell between two linear maps, one of the input and one of the previous output."""

    n_gates: ClassVar[int]
    parts: ClassVar[tuple[str, ...]]

    def __init__(self, size: int) -> None:
        self.size = size

    @abc.abstractmethod
    def cell(self, hidden: Hidden, of_input: Gates, of_output: Gates) -> Hidden: ...

    @abc.abstractmethod
    def initial_bias(self) -> Array: ...

    def init(self, key: PRNGKeyArray, width: int) -> Tree:
        input_key, recurrent_key = jax.random.split(key)
        draw, n = jax.nn.initializers.lecun_normal(), self.n_gates * self.size
        return {
            "kernel": draw(input_key, (width, n), jnp.float32),
            "recurrent_kernel": draw(recurrent_key, (self.size, n), jnp.float32),
            "bias": self.initial_bias(),
        }

    def initial_hidden(self, n_envs: int) -> Tree:
        return {part: np.zeros((n_envs, self.size), np.float32) for part in self.parts}

    def step(self, weights: Tree, hidden: Hidden, features: Float[Array, "env width"]) -> Hidden:
        return self.cell(hidden, _of_input(weights, features), hidden["output"] @ weights["recurrent_kernel"])

    def unroll(
        self, weights: Tree, hidden: Hidden, features: Float[Array, "rows width"], resets: Bool[Array, "time env"]
    ) -> Hidden:
        """Takes the features of [time, env] in a row, and returns the state after each step as [time, env, size]."""
        of_input = _of_input(weights, features).reshape(*resets.shape, -1)  # One large product, outside the loop.
        return _scan(self.cell, weights["recurrent_kernel"], hidden, of_input, resets)


class GRU(RecurrentLayer):
    """Cho et al. (2014), with the reset gate after the product, as in cuDNN."""

    n_gates, parts = 3, ("output",)

    def cell(self, hidden: Hidden, of_input: Gates, of_output: Gates) -> Hidden:
        n = 2 * self.size
        reset, keep = jnp.split(jax.nn.sigmoid(of_input[:, :n] + of_output[:, :n]), 2, axis=1)
        new = jnp.tanh(of_input[:, n:] + reset * of_output[:, n:])
        return {"output": new + keep * (hidden["output"] - new)}

    def initial_bias(self) -> Array:
        zeros = jnp.zeros(self.size, jnp.float32)
        return jnp.concatenate([zeros, _keep_bias(self.size), zeros])


class LSTM(RecurrentLayer):
    """Hochreiter and Schmidhuber (1997), with a forget gate."""

    n_gates, parts = 4, ("cell", "output")

    def cell(self, hidden: Hidden, of_input: Gates, of_output: Gates) -> Hidden:
        gates, n = of_input + of_output, 3 * self.size
        write, keep, read = jnp.split(jax.nn.sigmoid(gates[:, :n]), 3, axis=1)
        cell = keep * hidden["cell"] + write * jnp.tanh(gates[:, n:])
        return {"cell": cell, "output": read * jnp.tanh(cell)}

    def initial_bias(self) -> Array:
        keep = _keep_bias(self.size)
        return jnp.concatenate([-keep, keep, jnp.zeros(2 * self.size, jnp.float32)])


LAYERS: Mapping[str, type[RecurrentLayer]] = {"gru": GRU, "lstm": LSTM}


def _of_input(weights: Tree, features: Array) -> Gates:
    return features @ weights["kernel"] + weights["bias"][None]


def _cleared(hidden: Hidden, resets: Array) -> Hidden:
    return {name: jnp.where(resets[..., None], 0, part) for name, part in hidden.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(cell: Cell, kernel: Array, first: Hidden, of_input: Array, resets: Array) -> Hidden:
    def step(hidden: Hidden, given: tuple[Gates, Array]) -> tuple[Hidden, Hidden]:
        hidden = _cleared(hidden, given[1])
        hidden = cell(hidden, given[0], hidden["output"] @ kernel)
        return hidden, hidden

    return jax.lax.scan(step, first, (of_input, resets))[1]


def _scan_forward(cell: Cell, *arguments: Tree) -> tuple[Hidden, Tree]:
    after = _scan(cell, *arguments)
    return after, (*arguments, after)


def _scan_backward(cell: Cell, saved: Tree, of_after: Hidden) -> Tree:
    """JAX's own gradient adds up the kernel's at every step, and takes nearly twice as long on a CPU.

    Here the cells are linearized all at once, and the kernel's gradient is one product after the loop.
    """
    kernel, first, of_input, resets, after = saved
    before = _cleared({name: jnp.concatenate([first[name][None], after[name][:-1]]) for name in first}, resets)
    outputs = before["output"].reshape(resets.size, -1)
    pullbacks = jax.vmap(lambda *each: jax.vjp(cell, *each)[1])(
        before, of_input, (outputs @ kernel).reshape(of_input.shape)
    )
    transposed = jax.lax.optimization_barrier(kernel.T)  # Or XLA would transpose it in every step.

    def step_back(later: Hidden, given: Tree) -> Tree:
        pullback, own, reset = given
        to_hidden, to_input, to_product = pullback(jax.tree.map(jnp.add, later, own))
        to_hidden["output"] += to_product @ transposed
        return _cleared(to_hidden, reset), (to_input, to_product)

    to_first, (to_input, to_product) = jax.lax.scan(
        step_back, jax.tree.map(jnp.zeros_like, first), (pullbacks, of_after, resets), reverse=True
    )
    return outputs.T @ to_product.reshape(resets.size, -1), to_first, to_input, None


_scan.defvjp(_scan_forward, _scan_backward)


def _keep_bias(size: int) -> Array:
    """The units start with spans of memory from one step to dozens (Tallec and Ollivier, 2018).

    With no bias each would forget half at every step, and a distant cue would leave no gradient.
    """
    return jnp.linspace(-2, 4, size, dtype=jnp.float32)
