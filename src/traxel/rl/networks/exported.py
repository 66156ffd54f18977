"""Stores a user's subclass of a policy network as a JAX export of all that it computes, and runs it from that."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel.inference.network_specs import NetworkSpec, rebuild_module, spec_of, without_export
from traxel.models.model import Model, Tree
from traxel.rl import masks
from traxel.rl.batches import blank_observations
from traxel.rl.networks.distributions import Distribution, distribution_for
from traxel.rl.spaces import Space
from traxel.rl.types import Action, Actor


class LoadedNetwork(Protocol):
    """What a trained policy needs of its network. `PolicyNetwork` describes each part."""

    observation_space: Space
    action_space: Space
    distribution: Distribution

    def init(self, key: PRNGKeyArray) -> tuple[Tree, Tree]: ...

    def actor(self) -> Actor: ...

    def infer(self, weights: Tree, state: Tree, carry: Tree, observations: Tree) -> tuple[dict[str, Array], Tree]: ...


def export_policy(network: LoadedNetwork) -> NetworkSpec:
    """The carry is stored as a flat tuple, since an export cannot hold its classes."""
    actor, distribution = network.actor(), network.distribution
    stock = distribution_for(network.action_space, masks.is_masked(network.observation_space))
    if type(distribution) is not type(stock) or actor.draw_noise != distribution.draw_noise:
        return without_export("it has a distribution or noise of its own")
    first_carry, structure = jax.tree.flatten(actor.initial_carry(1))

    def apply(weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool) -> tuple[Tree, Tree]:
        arguments = weights, state, jax.tree.unflatten(structure, inputs["carry"]), inputs["observations"]
        results = {"act": actor.act(*arguments, inputs["noise"]), "infer": network.infer(*arguments)}
        return {name: (result, tuple(jax.tree.leaves(carry))) for name, (result, carry) in results.items()}, state

    inputs = {
        "carry": tuple(map(np.asarray, first_carry)),
        "observations": blank_observations(network.observation_space, 1),
        "noise": np.zeros((1, *distribution.noise_shape), np.float32),
    }
    return spec_of(Model(lambda key, inputs: network.init(key), apply), inputs) | {"carry": inputs["carry"]}


class ExportedNetwork:
    """The export computes both `act` and `infer`, and the compiler drops whichever is not used."""

    def __init__(self, spec: Mapping[str, Any], observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.distribution = distribution_for(action_space, masks.is_masked(observation_space))
        self._model: Model = rebuild_module(dict(spec))
        self._first_carry = spec["carry"]

    def init(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        return self._model.init(key, None)

    def actor(self) -> Actor:
        def act(weights: Tree, state: Tree, carry: Tree, observations: Tree, noise: Array) -> tuple[Action, Tree]:
            action, carry = self._call(weights, state, carry, observations, noise)["act"]
            return Action(**action), carry

        return Actor(act, self.distribution.draw_noise, lambda n: tuple(x.repeat(n, axis=0) for x in self._first_carry))

    def infer(self, weights: Tree, state: Tree, carry: Tree, observations: Tree) -> tuple[dict[str, Array], Tree]:
        return self._call(weights, state, carry, observations, jnp.float32(0))["infer"]

    def _call(self, weights: Tree, state: Tree, carry: Tree, observations: Tree, noise: Array) -> Tree:
        shape = jax.tree.leaves(observations)[0].shape[0], *self.distribution.noise_shape
        inputs = {"carry": carry, "observations": observations, "noise": jnp.broadcast_to(noise, shape)}
        return self._model.apply(weights, state, inputs, jax.random.key(0), False)[0]
