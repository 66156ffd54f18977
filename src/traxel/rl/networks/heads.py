"""The kinds of policy network, which differ in their heads."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from gymnasium.spaces import Discrete
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError, summarize
from traxel.inference.network_specs import needs_model, rebuild_module
from traxel.models.mlp import MLP
from traxel.models.model import Tree
from traxel.rl.networks.base import BodySettings, Features, PolicyNetwork, apply_head, init_head
from traxel.rl.networks.exported import ExportedNetwork, LoadedNetwork
from traxel.rl.spaces import Space, build_space


class PolicyAlone(PolicyNetwork):
    """A distribution over actions. `initial_std` is for Box actions, as a share of half the range; 1 by default."""

    kind = "policy"

    def __init__(
        self, observation_space: Space, action_space: Space, body: BodySettings, initial_std: float | None = None
    ) -> None:
        super().__init__(observation_space, action_space, body)
        if initial_std is not None and not self.distribution.n_shared:
            raise UsageError(f"initial_std is for Box actions, and these are {action_space}. Leave it out.")
        self._initial_std = initial_std or 1.0

    def _init_heads(self, keys: PRNGKeyArray, width: int) -> dict[str, Tree]:
        # A small head starts the policy near uniform, whatever the body does.
        head = init_head(keys[0], width, self.distribution.n_outputs, gain=0.01)
        if self.distribution.n_shared:
            head["log_std"] = jnp.full(self.distribution.n_shared, math.log(self._initial_std), jnp.float32)
        return {"policy_head": head}

    def _apply_heads(self, weights: Tree, features: Mapping[str, Features]) -> tuple[Array, Array | None]:
        parameters = apply_head(weights["policy_head"], features["torso"])
        if self.distribution.n_shared:
            log_std = jnp.broadcast_to(weights["policy_head"]["log_std"], parameters.shape)
            parameters = jnp.concatenate([parameters, log_std], axis=1)
        return parameters, None


class PolicyAndValue(PolicyAlone):
    """A value too, with a body of its own if there are `two_towers`."""

    kind = "policy_and_value"

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        body: BodySettings,
        initial_std: float | None = None,
        two_towers: bool = True,
    ) -> None:
        super().__init__(observation_space, action_space, body, initial_std)
        self.heads = {"two_towers": two_towers}
        self.towers = ("torso", "value_torso") if two_towers else ("torso",)

    def _init_heads(self, keys: PRNGKeyArray, width: int) -> dict[str, Tree]:
        return super()._init_heads(keys, width) | {"value_head": init_head(keys[1], width, 1, gain=1.0)}

    def _apply_heads(self, weights: Tree, features: Mapping[str, Features]) -> tuple[Array, Array | None]:
        value = apply_head(weights["value_head"], features[self.towers[-1]])[:, 0]
        return super()._apply_heads(weights, features)[0], value


class QNetwork(PolicyNetwork):
    """The parameters are Q values, so a temperature samples by softmax(Q / temperature). The value is the largest.

    A dueling network (Wang et al., 2016) has Q = V + A - mean(A).
    """

    kind = "q"
    default_body = MLP((64, 64), out_activation=True, kernel_init="fan_in_uniform")

    def __init__(self, observation_space: Space, action_space: Space, body: BodySettings, dueling: bool) -> None:
        if not isinstance(action_space, Discrete):
            raise UsageError(f"DQN needs Discrete actions, and these are {action_space}. Use PPO or AWR.")
        super().__init__(observation_space, action_space, body)
        self.heads = {"dueling": dueling}

    def _init_heads(self, keys: PRNGKeyArray, width: int) -> dict[str, Tree]:
        gain = 3**-0.5  # As PyTorch's layers have, for which the published settings were tuned.
        heads = {"policy_head": init_head(keys[0], width, self.distribution.n_outputs, gain)}
        return heads | ({"value_head": init_head(keys[1], width, 1, gain)} if self.heads["dueling"] else {})

    def _apply_heads(self, weights: Tree, features: Mapping[str, Features]) -> tuple[Array, Array | None]:
        q = apply_head(weights["policy_head"], features["torso"])
        if self.heads["dueling"]:
            q = apply_head(weights["value_head"], features["torso"]) + q - q.mean(axis=1, keepdims=True)
        return q, q.max(axis=1)


_KINDS: dict[str, Any] = {each.kind: each for each in (PolicyAlone, PolicyAndValue, QNetwork)}


def rebuild_network(spec: Mapping[str, Any], model: Any = None) -> LoadedNetwork:
    """`model` is the body, or the subclass that was trained, or the two as a pair; or a trainer's own network."""
    if isinstance(model, PolicyNetwork):
        return model
    heads, network = dict(spec["heads"]), spec["network"]
    kind = heads.pop("kind")
    spaces = build_space(spec["observation_space"]), build_space(spec["action_space"])
    subclass, given_body = _subclass_and_body(model)
    if "subclass" in network and subclass is None:
        if model is None:
            return ExportedNetwork(network, *spaces)
        raise needs_model(f"a body alone would not act as its class {network['subclass']} did")
    body = BodySettings(
        rebuild_module(network.get("body", network), given_body),
        spec["normalize_observations"],
        spec["len_history_for_policy"],
    )
    if subclass is None:
        return _KINDS[kind](*spaces, body, **heads)
    taken = [name for name in inspect.signature(subclass).parameters if name in heads]
    try:
        return subclass(*spaces, body, **{name: heads[name] for name in taken})
    except TypeError as error:
        raise UsageError(
            f"model cannot be built from two spaces and a body ({summarize(error)}). "
            "Give its other arguments with functools.partial."
        ) from error


def _subclass_and_body(model: Any) -> tuple[Any, Any]:
    first, second = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    kind = first.func if isinstance(first, functools.partial) else first
    return (first, second) if inspect.isclass(kind) and issubclass(kind, PolicyNetwork) else (None, model)
