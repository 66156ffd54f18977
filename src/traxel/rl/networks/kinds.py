"""The stock kinds of policy network, which differ in their heads, and how a checkpoint's is rebuilt."""

import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Discrete
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.errors import UsageError, summarize
from traxel.inference.network_specs import needs_model, rebuild_module
from traxel.models.model import Tree
from traxel.rl.networks.base import NETWORK_ARGUMENTS, STOCK_KINDS, BodySettings, PolicyNetwork
from traxel.rl.networks.exported import ExportedNetwork, LoadedNetwork
from traxel.rl.networks.features import Allowed, masked
from traxel.rl.networks.heads import DistributionHead, Features, LinearHead
from traxel.rl.spaces import Space, build_space
from traxel.settings.documentation import documented, documented_methods


class PolicyAlone(PolicyNetwork):
    """A distribution over actions. `initial_std` is for Box actions, as a share of half the range; 1 by default."""

    kind = "policy"

    def __init__(
        self, observation_space: Space, action_space: Space, body: BodySettings, initial_std: float | None = None
    ) -> None:
        super().__init__(observation_space, action_space, body)
        if initial_std is not None and not self.distribution.n_shared:
            raise UsageError(f"initial_std is for Box actions, and these are {action_space}. Leave it out.")
        self.heads["policy_head"] = DistributionHead(self.distribution, initial_std or 1.0)


@documented_methods(NETWORK_ARGUMENTS)
@documented(NETWORK_ARGUMENTS)
class PolicyAndValue(PolicyAlone):
    """The network of an on-policy algorithm: a policy head and a value head, over one body or two.

    Args:
      initial_std: The first standard deviation of Box actions, as a fraction of half their range. None means 1.
      two_towers: Whether the value has a body of its own.
    """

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
        self.arguments = {"two_towers": two_towers}
        self.towers = ("torso", "value_torso") if two_towers else ("torso",)
        self.heads["value_head"] = LinearHead(1, tower=self.towers[-1])

    def read_out(self, weights: Tree, features: Mapping[str, Features], allowed: Allowed) -> tuple[Array, Array | None]:
        """Returns the distribution's parameters, before the mask, and the value. Override it to combine heads."""
        value = self.head("value_head", weights, features)[:, 0]
        return super().read_out(weights, features, allowed)[0], value


class QNetwork(PolicyNetwork):
    """The parameters are Q values, so a temperature samples by softmax(Q / temperature). The value is the largest.

    A dueling network (Wang et al., 2016) has Q = V + A - mean(A), where the mean is over the allowed actions.
    With `n_quantiles`, it gives so many quantiles of each action's return, and Q is their mean.
    """

    kind = "q"

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        body: BodySettings,
        dueling: bool,
        n_quantiles: int | None = None,
    ) -> None:
        if not isinstance(action_space, Discrete):
            raise UsageError(f"DQN needs Discrete actions, and these are {action_space}. Use PPO or AWR.")
        super().__init__(observation_space, action_space, body)
        self.arguments = {"dueling": dueling} | ({"n_quantiles": n_quantiles} if n_quantiles else {})
        self._n_estimates = n_quantiles or 1
        gain = 3**-0.5  # As PyTorch's layers have, for which the published settings were tuned.
        self.heads["policy_head"] = LinearHead(self.distribution.n_outputs * self._n_estimates, gain)
        if dueling:
            self.heads["value_head"] = LinearHead(self._n_estimates, gain)

    def read_out(self, weights: Tree, features: Mapping[str, Features], allowed: Allowed) -> tuple[Array, Array | None]:
        q = self._read_quantiles(weights, features, allowed).mean(axis=2)
        return q, masked(q, allowed).max(axis=1)

    def quantiles(
        self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "batch action quantile"], Float[Array, "batch action"], Tree]:
        """Also returns the Q values, which alone are masked, and the model state. With a key it is in training mode."""
        (features, state), allowed = self.features(weights, state, windows, key), self.encoder.allowed(windows)
        quantiles = self._read_quantiles(weights, features, allowed)
        return quantiles, masked(quantiles.mean(axis=2), allowed), state

    def _read_quantiles(self, weights: Tree, features: Mapping[str, Features], allowed: Allowed) -> Array:
        outputs: Array = self.head("policy_head", weights, features)
        outputs = outputs.reshape(outputs.shape[0], self.distribution.n_outputs, self._n_estimates)
        if self.arguments["dueling"]:
            return outputs + self.head("value_head", weights, features)[:, None] - _mean(outputs, allowed)
        return outputs


def _mean(values: Float[Array, "batch action quantile"], allowed: Allowed) -> Array:
    if allowed is None:
        return values.mean(axis=1, keepdims=True)
    return values.mean(axis=1, keepdims=True, where=allowed[:, :, None])


def _stock_kind(kind: str) -> Any:
    """A kind is known once its module is imported, which the trainer that uses it does."""
    if kind not in STOCK_KINDS:
        trainers = importlib.import_module("traxel.rl")
        for name in trainers.__all__:
            getattr(trainers, name)
    if kind not in STOCK_KINDS:
        raise UsageError(f"This Traxel has no policy network of the kind {kind!r}. Upgrade it.")
    return STOCK_KINDS[kind]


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
        memory=spec.get("memory"),
        memory_size=spec.get("memory_size"),
    )
    if subclass is None:
        return _stock_kind(kind)(*spaces, body, **heads)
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
