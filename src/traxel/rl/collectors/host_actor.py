"""Chooses actions for host environments, one call for each step."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from traxel._xla.numpy_program import NumpyProgram
from traxel.models.model import Tree
from traxel.rl.batches import blank_observations
from traxel.rl.envs.host.group import EnvGroup, GroupStep, Mask
from traxel.rl.types import Actor
from traxel.seeds import KeyData, derive_key
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.schedules.scheduled import Clock


class HostActor:
    """Acts in NumPy if the policy is small and has no memory, and otherwise by a compiled call.

    Attributes:
      carry: The policy's memory in each environment.
    """

    def __init__(self, actor: Actor, envs: EnvGroup, devices: Devices, noise_block_steps: int) -> None:
        self._actor, self._envs, self._devices, self._device = actor, envs, devices, devices.first
        self._act_compiled = jax.jit(self._act_purely)
        self._refresh = actor.refresh and jax.jit(actor.refresh)
        self._forget = jax.jit(actor.forget)
        shape = noise_block_steps, envs.n_envs
        # The clock counts the steps of all hosts, so exploration is drawn for all, and this host takes its share.
        n_clocked = envs.n_envs * (devices.n_hosts if actor.explore else 1)
        own = devices.own_rows(n_clocked) if actor.explore else slice(None)
        self._block_shape = block = noise_block_steps, n_clocked
        self._draw = jax.jit(lambda key: actor.draw_noise(as_key(key), shape))
        self._draw_collecting = jax.jit(lambda key, clock: actor.collecting_noise(as_key(key), block, clock)[:, own])
        self._program: NumpyProgram | None = None
        self.carry: Tree = jax.device_put(actor.initial_carry(envs.n_envs), self._device)
        self._has_memory = bool(jax.tree.leaves(self.carry))

    def take_weights(self, weights: Tree, model_state: Tree) -> None:
        network = self._devices.on_first((weights, model_state))
        self._act = self._bind(network)
        if self._refresh:
            self.carry = self._refresh(*network, self.carry)

    def start_collecting(self, seed: int, epoch: int, clock: Clock) -> None:
        """Addresses the noise for the calls that follow."""
        clocks = map(clock.after, itertools.count(0, math.prod(self._block_shape)))
        self._noise = _stream(lambda key: self._draw_collecting(key, next(clocks)), seed, epoch)

    def start_playing(self, seed: int, counter: int, temperature: float) -> None:
        self._noise = _stream(lambda key: np.float32(temperature) * np.asarray(self._draw(key)), seed, counter)

    def act(self, observation: Tree) -> tuple[npt.NDArray[Any], Tree]:
        """Returns the samples, and the actions for the environments."""
        action, self.carry = self._act(self.carry, observation, next(self._noise))
        in_space = action.in_space
        return np.asarray(action.sample), in_space if type(in_space) is np.ndarray else _on_host(in_space)

    def forget_after(self, result: GroupStep) -> None:
        if self._has_memory:
            done = result.terminated | result.truncated
            self.forget(done if result.is_reset is None else done | result.is_reset)

    def forget(self, mask: Mask) -> None:
        if self._has_memory and mask.any():
            self.carry = self._forget(self.carry, mask)

    def set_carry(self, carry: Tree) -> None:
        self.carry = jax.device_put(carry, self._device)

    def _act_purely(self, network: tuple[Tree, Tree], carry: Tree, observation: Tree, noise: Tree) -> Tree:
        return self._actor.act(*network, carry, observation, noise)

    def _bind(self, network: tuple[Tree, Tree]) -> Callable[..., Tree]:
        if self._program is None and not self._has_memory:
            n_envs = self._envs.n_envs
            observation = blank_observations(self._envs.observation_space, n_envs)
            noise = jax.eval_shape(lambda: self._actor.draw_noise(jax.random.key(0), (n_envs,)))
            self._program = NumpyProgram(self._act_purely, network, self.carry, observation, noise)
        if self._program and self._program.is_usable:
            return self._program.bind(network)
        return functools.partial(self._act_compiled, jax.device_put(network, self._device))


def _on_host(actions: Tree) -> Tree:
    return jax.tree.map(np.asarray, actions) if isinstance(actions, dict | tuple) else np.asarray(actions)


def _stream(draw_block: Callable[[KeyData], Any], seed: int, counter: int) -> Iterator[npt.NDArray[Any]]:
    for block in itertools.count():
        yield from np.asarray(draw_block(derive_key(seed, "noise", counter, block)))
