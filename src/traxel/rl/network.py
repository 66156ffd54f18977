"""The policy and value network: a body of the user's choice between stock inputs and heads."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.adapters import as_model, instantiate
from traxel.models.contract import Model, Tree
from traxel.models.mlp import MLP, flatten_features
from traxel.rl import spaces
from traxel.rl.algorithms.contract import Action, Actor
from traxel.rl.batches import blank_observations
from traxel.rl.distributions import distribution_for
from traxel.rl.features import encode_observations
from traxel.rl.memory import ObservationHistory
from traxel.rl.normalization import Moments
from traxel.settings.checks import Count, Flag, OptionalPositive, Settings
from traxel.trainer.blueprints import blueprint_of, rebuild


@dataclasses.dataclass(frozen=True)
class NetworkSettings(Settings):
    """The shape of the network.

    Attributes:
      model: The body: a Flax module or a `Model`, or a function that returns one. It maps encoded
        observations to features. The default is a 64x64 tanh `MLP`.
      two_towers: Whether the value has a body of its own.
      normalize_observations: Standardizes each feature by running statistics, saved with the policy.
      initial_std: For Box actions, as a share of half the range. The default is 1.
      len_history_for_policy: Above 1, the body sees that many of the latest observations, on a new axis 1.
    """

    model: Any = None
    two_towers: Flag = True
    normalize_observations: Flag = False
    initial_std: OptionalPositive = None
    len_history_for_policy: Count = 1


class Outputs(NamedTuple):
    parameters: Float[Array, "batch parameters"]
    value: Float[Array, " batch"]
    model_state: Tree


class PolicyAndValue:
    """Pure functions over weights named `torso`, `value_torso`, `policy_head` and `value_head`.

    The model state's `value_scale` turns the value head's output into units of the environment's reward.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, settings: NetworkSettings) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.distribution = distribution_for(action_space)
        self.history = ObservationHistory(observation_space, settings.len_history_for_policy)
        if settings.initial_std is not None and not self.distribution.n_shared:
            raise UsageError(f"initial_std is for Box actions, and these are {action_space}. Leave it out.")
        default_body = MLP((64, 64), "tanh", out_activation=True, kernel_init="orthogonal")
        module = default_body if settings.model is None else instantiate("model", settings.model)
        self.settings = dataclasses.replace(settings, model=module)
        self._body: Model = as_model(module)
        self._towers = ("torso", "value_torso") if settings.two_towers else ("torso",)

    def blueprint(self) -> dict[str, Any]:
        return {
            "kind": "policy",
            "observation_space": spaces.describe_space(self.observation_space),
            "action_space": spaces.describe_space(self.action_space),
            "network": blueprint_of(self.settings.model, jax.eval_shape(self._blank_inputs)),
            "two_towers": self.settings.two_towers,
            "normalize_observations": self.settings.normalize_observations,
            "len_history_for_policy": self.history.length,
        }

    @classmethod
    def from_blueprint(cls, blueprint: Mapping[str, Any], model: Any = None) -> Self:
        return cls(
            spaces.build_space(blueprint["observation_space"]),
            spaces.build_space(blueprint["action_space"]),
            NetworkSettings(
                rebuild(blueprint["network"], model),
                blueprint["two_towers"],
                blueprint["normalize_observations"],
                len_history_for_policy=blueprint["len_history_for_policy"],
            ),
        )

    def init(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        """Returns the weights and the model state."""
        inputs = self._blank_inputs()
        policy_key, value_key, *tower_keys = jax.random.split(key, 2 + len(self._towers))
        weights: dict[str, Tree] = {}
        state: dict[str, Tree] = {"value_scale": jnp.ones((), jnp.float32)}
        for tower, tower_key in zip(self._towers, tower_keys, strict=True):
            weights[tower], state[tower] = self._body.init(tower_key, inputs)
        width = jax.eval_shape(lambda: self._features("torso", weights, state, inputs, key, False)[0]).shape[1]
        # A small policy head starts the policy near uniform, whatever the body does.
        weights["policy_head"] = _init_head(policy_key, width, self.distribution.n_outputs, gain=0.01)
        weights["value_head"] = _init_head(value_key, width, 1, gain=1.0)
        if self.distribution.n_shared:
            log_std = math.log(self.settings.initial_std or 1.0)
            weights["policy_head"]["log_std"] = jnp.full(self.distribution.n_shared, log_std, jnp.float32)
        if self.settings.normalize_observations:
            encoded = encode_observations(self.observation_space, blank_observations(self.observation_space, 1))
            state["normalizer"] = jax.tree.map(lambda leaf: Moments.empty(leaf.shape[1:]), encoded)
        return weights, state

    def prepare(self, state: Tree, windows: Tree) -> Tree:
        """Returns what the body sees of a batch of windows of raw observations."""

        def prepare_each(observations: Tree) -> Tree:
            inputs = encode_observations(self.observation_space, observations)
            if "normalizer" in state:
                return jax.tree.map(lambda leaf, moments: moments.standardize(leaf), inputs, state["normalizer"])
            return inputs

        return self.history.map_observations(prepare_each, windows)

    def observe(self, state: Tree, observations: Tree) -> Tree:
        """Returns the model state with a batch of raw observations added to the statistics."""
        if not self.settings.normalize_observations:
            return state
        inputs = encode_observations(self.observation_space, observations)
        return state | {"normalizer": jax.tree.map(lambda x, m: m.including(x), inputs, state["normalizer"])}

    def apply(self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None) -> Outputs:
        """Runs in training mode (dropout, batch statistics) if given a key. Unused outputs cost nothing."""
        inputs = self.prepare(state, windows)
        features, new_state = {}, dict(state)
        for index, tower in enumerate(self._towers):
            tower_key = jax.random.key(0) if key is None else jax.random.fold_in(key, index)
            features[tower], new_state[tower] = self._features(
                tower, weights, state, inputs, tower_key, key is not None
            )
        parameters = _apply_head(weights["policy_head"], features["torso"])
        if self.distribution.n_shared:
            log_std = jnp.broadcast_to(weights["policy_head"]["log_std"], parameters.shape)
            parameters = jnp.concatenate([parameters, log_std], axis=1)
        value = _apply_head(weights["value_head"], features[self._towers[-1]])[:, 0]
        return Outputs(parameters, value, new_state)

    def actor(self) -> Actor:
        def act(weights: Tree, state: Tree, carry: Tree, observations: Tree, noise: Array) -> tuple[Action, Tree]:
            windows, carry = self.history.look(carry, observations)
            sample = self.distribution.sample(self.apply(weights, state, windows).parameters, noise)
            return Action(sample, self.distribution.to_action(sample)), carry

        return Actor(act, self.distribution.draw_noise, self.history.initial_carry)

    def infer(self, weights: Tree, state: Tree, carry: Tree, observations: Tree) -> tuple[dict[str, Array], Tree]:
        """Returns what a user gets from a trained policy, by name, and the carry."""
        windows, carry = self.history.look(carry, observations)
        parameters, value, _ = self.apply(weights, state, windows)
        action = self.distribution.greedy_action(parameters)
        return {"action": action, "action_parameters": parameters, "value": value * state["value_scale"]}, carry

    def _blank_inputs(self) -> Tree:
        windows, _ = self.history.look(self.history.initial_carry(1), blank_observations(self.observation_space, 1))
        return self.prepare({}, windows)

    def _features(
        self, tower: str, weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool
    ) -> tuple[Float[Array, "batch width"], Tree]:
        outputs, new_state = self._body.apply(weights[tower], state[tower], inputs, key, train)
        return flatten_features(outputs).astype(jnp.float32), new_state


def _init_head(key: PRNGKeyArray, n_inputs: int, n_outputs: int, gain: float) -> dict[str, Array]:
    kernel = jax.random.normal(key, (n_inputs, n_outputs), jnp.float32) * (gain / math.sqrt(n_inputs))
    return {"kernel": kernel, "bias": jnp.zeros(n_outputs, jnp.float32)}


def _apply_head(head: Mapping[str, Array], features: Float[Array, "batch width"]) -> Array:
    return features @ head["kernel"] + head["bias"][None]
