"""IQL's network: a Gaussian actor, critics Q(s, a), and a value V(s)."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.critics import ActorAndCritics, Bounded, CriticHead
from traxel.rl.networks.distributions import Gaussian, Parameters, PerSample
from traxel.rl.networks.heads import DistributionHead
from traxel.rl.spaces import Space

_INITIAL_STD = 0.5
_LOG_STD_RANGE = (-5.0, 2.0)


class ClippedGaussian(Bounded):
    """A Gaussian round tanh of the head's outputs, with one standard deviation for all states.

    Samples are clipped and not squashed, so a logged action on a bound has a density like any other.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.n_shared = self.n_outputs

    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample:
        return Gaussian.log_prob(self, _of_gaussian(parameters), sample)

    def _own_sample(self, parameters: Parameters, normal: Array) -> Array:
        return jnp.clip(Gaussian.sample(self, _of_gaussian(parameters), normal), -1, 1)


def _of_gaussian(parameters: Parameters) -> Parameters:
    outputs, log_std = jnp.split(parameters, 2, axis=1)
    return jnp.concatenate([jnp.tanh(outputs), jnp.clip(log_std, *_LOG_STD_RANGE)], axis=1)


class ActorCriticsAndValue(ActorAndCritics):
    """V is built as a critic is, but takes no action. `split` counts its weights among the critics'."""

    kind = "actor_critics_and_value"
    stochastic_distribution = ClippedGaussian

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        body: BodySettings,
        n_critics: int = 2,
        critic_widths: Sequence[int] | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, body, n_critics, critic_widths)
        self.arguments = {name: self.arguments[name] for name in ("n_critics", "critic_widths")}
        self.heads["policy_head"] = DistributionHead(self.distribution, _INITIAL_STD)
        self.heads["value_head"] = CriticHead(self.critic_layers, 0, self.heads["critic_0"].tower)

    def values(self, weights: Tree, state: Tree, windows: Tree) -> PerSample:
        """Takes the critics' weights."""
        value: PerSample = self.head("value_head", weights, self.features(weights, state, windows)[0], ())
        return value

    def q_values_and_value(
        self, weights: Tree, state: Tree, windows: Tree, samples: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, "critic batch"], PerSample, Tree]:
        """As `q_values` in training mode, with one pass through a body that the heads share."""
        features, state = self.features(weights, state, windows, key)
        q = self._read_critics(weights, features, samples, key)
        return q, self.head("value_head", weights, features, ()), state
