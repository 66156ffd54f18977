"""Actors whose actions are differentiable, and critics Q(s, a) of those, for off-policy control in a bounded Box."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.mlp import MLP
from traxel.models.model import Tree
from traxel.rl.networks.base import NETWORK_ARGUMENTS, BodySettings, PolicyNetwork
from traxel.rl.networks.distributions import Distribution, Gaussian, Parameters, PerSample
from traxel.rl.networks.features import Allowed
from traxel.rl.networks.heads import INPUTS, Features, LinearHead
from traxel.rl.spaces import Space
from traxel.rl.types import Actor
from traxel.settings import checks
from traxel.settings.documentation import documented, documented_methods
from traxel.trainer.schedules.scheduled import Clock, ScheduledValue, value_at

_ACTOR_PARTS = ("torso", "policy_head")
_GAIN = 3**-0.5  # As PyTorch's layers have, for which the published settings were tuned.
_LOG_STD_RANGE = (-20.0, 2.0)
_UNIFORM_CENTRE = 2.0


class Bounded(Gaussian):
    """Samples lie from -1 to 1, which spans the Box.

    The noise is [2, n]: a normal one, then zeros, or else 2 plus a sample that is taken whatever the parameters are.
    """

    def __init__(self, space: Space) -> None:
        if not isinstance(space, spaces.Box):
            raise UsageError(f"A critic Q(s, a) needs Box actions, and these are {space}. Use PPO or AWR.")
        super().__init__(space)
        if self._is_whole:
            raise UsageError(
                f"A critic Q(s, a) needs continuous actions, and {space} holds whole numbers. Make it a Box of floats "
                "that the environment rounds, or use PPO or AWR."
            )
        if not self._is_scaled.all():
            raise UsageError(
                f"Actions that are squashed by tanh need bounds at most a million apart, and these are {space}. "
                "Bound them with gymnasium.wrappers.TransformAction, or use PPO or AWR."
            )
        self.n_shared, self.noise_shape = 0, (2, self.n_outputs)

    def draw_noise(self, key: PRNGKeyArray, batch_shape: tuple[int, ...]) -> Array:
        normal = jax.random.normal(key, (*batch_shape, self.noise_shape[1]), jnp.float32)
        return jnp.stack([normal, jnp.zeros_like(normal)], axis=-2)

    def draw_uniform_noise(self, key: PRNGKeyArray, batch_shape: tuple[int, ...]) -> Array:
        """Returns noise with which samples are uniform."""
        uniform = jax.random.uniform(key, (*batch_shape, self.noise_shape[1]), jnp.float32, -1, 1)
        return jnp.stack([jnp.zeros_like(uniform), uniform + _UNIFORM_CENTRE], axis=-2)

    def sample(self, parameters: Parameters, noise: Array) -> Array:
        return jnp.where(noise[:, 1] > 0, noise[:, 1] - _UNIFORM_CENTRE, self._own_sample(parameters, noise[:, 0]))

    def entropy(self, parameters: Parameters) -> PerSample:
        raise UsageError(f"A {type(self).__name__} distribution has no formula for its entropy.")

    overshoot = Distribution.overshoot

    @abc.abstractmethod
    def _own_sample(self, parameters: Parameters, normal: Array) -> Array: ...


class SquashedGaussian(Bounded):
    """tanh of a Gaussian. The parameters are its means, then its log standard deviations, which count from -20 to 2."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.n_outputs *= 2

    def sample_and_log_prob(self, parameters: Parameters, key: PRNGKeyArray) -> tuple[Array, PerSample]:
        """Both are differentiable in the parameters, and stay exact where tanh has rounded to 1."""
        mean, log_std = _mean_and_log_std(parameters)
        normal = jax.random.normal(key, mean.shape, jnp.float32)
        unsquashed = mean + jnp.exp(log_std) * normal
        return jnp.tanh(unsquashed), _squashed_log_prob(unsquashed, normal, log_std)

    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample:
        mean, log_std = _mean_and_log_std(parameters)
        unsquashed = jnp.arctanh(jnp.clip(sample, -1 + 1e-6, 1 - 1e-6))
        return _squashed_log_prob(unsquashed, (unsquashed - mean) * jnp.exp(-log_std), log_std)

    def _own_sample(self, parameters: Parameters, normal: Array) -> Array:
        mean, log_std = _mean_and_log_std(parameters)
        return jnp.tanh(mean + jnp.exp(log_std) * normal)


class Deterministic(Bounded):
    """tanh of the parameters. A temperature adds noise of that standard deviation, as a share of half the range."""

    def greedy_sample(self, parameters: Parameters) -> Array:
        return jnp.tanh(parameters)

    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample:
        raise UsageError("A deterministic actor has no log-probability. Leave is_deterministic out.")

    def _own_sample(self, parameters: Parameters, normal: Array) -> Array:
        return jnp.clip(jnp.tanh(parameters) + normal, -1, 1)


def _mean_and_log_std(parameters: Parameters) -> tuple[Array, Array]:
    mean, log_std = jnp.split(parameters, 2, axis=1)
    return mean, jnp.clip(log_std, *_LOG_STD_RANGE)


def _squashed_log_prob(unsquashed: Array, normal: Array, log_std: Array) -> PerSample:
    """log N(u) - log(1 - tanh(u)^2), where the latter is 2 (log 2 - u - softplus(-2u))."""
    log_slope = 2 * (math.log(2) - unsquashed - jax.nn.softplus(-2 * unsquashed))
    return -(normal**2 / 2 + log_std + math.log(2 * math.pi) / 2 + log_slope).sum(axis=1)


class CriticHead:
    """Q(s, a): an `MLP` over the features and the sample side by side, then one number. With no action it is V(s)."""

    def __init__(self, layers: MLP, n_actions: int, tower: str) -> None:
        self._layers, self._n_actions, self.tower = layers, n_actions, tower
        self._output = LinearHead(1, _GAIN)

    def init(self, key: PRNGKeyArray, width: int) -> Tree:
        layers_key, output_key = jax.random.split(key)
        layers = self._layers.init(layers_key, jnp.zeros((1, width + self._n_actions), jnp.float32))["params"]
        return {"layers": layers, "output": self._output.init(output_key, self._layers.layer_widths[-1])}

    def apply(self, weights: Tree, features: Features, samples: Tree, key: PRNGKeyArray | None = None) -> PerSample:
        rngs = {} if key is None else {"dropout": key}
        hidden: Tree = self._layers.apply({"params": weights["layers"]}, (features, samples), bool(rngs), rngs=rngs)
        return self._output.apply(weights["output"], hidden)[:, 0]


@documented_methods(NETWORK_ARGUMENTS)
@documented(NETWORK_ARGUMENTS)
class ActorAndCritics(PolicyNetwork):
    """The network of an off-policy actor-critic algorithm: a squashed Gaussian or deterministic actor, and Q critics.

    If the body is an `MLP`, each critic is another like it, over the observation and the action. Any other body has a
    copy that the critics share. The value is the least Q of the greedy action.

    Args:
      n_critics: How many Q networks there are.
      critic_widths: The widths of each critic's layers. None means those of an `MLP` body, or else (256, 256).
      is_deterministic: Whether the actor gives one action, as in DDPG and TD3, in place of a distribution.
    """

    kind = "actor_and_critics"
    default_body = MLP((256, 256), out_activation=True, kernel_init="fan_in_uniform")
    stochastic_distribution: ClassVar[type[Bounded]] = SquashedGaussian
    distribution: Bounded

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        body: BodySettings,
        n_critics: int = 2,
        critic_widths: Sequence[int] | None = None,
        is_deterministic: bool = False,
    ) -> None:
        distribution = (Deterministic if is_deterministic else self.stochastic_distribution)(action_space)
        super().__init__(observation_space, action_space, body, distribution)
        is_mlp = type(self.settings.model) is MLP
        self.towers = ("torso",) if is_mlp else ("torso", "critic_torso")
        layers = self.settings.model if is_mlp else self.default_body
        layers = layers.clone(layer_widths=critic_widths or layers.layer_widths, out_activation=True)
        self.critic_layers, widths = layers, list(layers.layer_widths)
        self.arguments = {"n_critics": n_critics, "critic_widths": widths, "is_deterministic": is_deterministic}
        self._critics = [f"critic_{index}" for index in range(checks.check_count("n_critics", n_critics))]
        critic = CriticHead(layers, distribution.noise_shape[1], INPUTS if is_mlp else "critic_torso")
        self.heads = {"policy_head": LinearHead(distribution.n_outputs, _GAIN), **dict.fromkeys(self._critics, critic)}

    def split(self, weights: Tree) -> tuple[Tree, Tree]:
        """Returns the actor's weights and the critics'. `|` joins them again."""
        actor = {name: weights[name] for name in _ACTOR_PARTS}
        return actor, {name: part for name, part in weights.items() if name not in actor}

    def action_parameters(
        self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None
    ) -> tuple[Parameters, Tree]:
        """Returns the parameters of the actor's distribution, and the model state. It takes the actor's weights."""
        features, state = self.features(weights, state, windows, key)
        return self.head("policy_head", weights, features), state

    def q_values(
        self, weights: Tree, state: Tree, windows: Tree, samples: Array, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "critic batch"], Tree]:
        """Returns Q as [critic, batch], and the model state. It needs only the critics' weights.

        Args:
          samples: A batch of actions, from -1 to 1.
        """
        features, state = self.features(weights, state, windows, key)
        return self._read_critics(weights, features, samples, key), state

    def read_out(self, weights: Tree, features: Mapping[str, Features], allowed: Allowed) -> tuple[Array, Array | None]:
        """Returns the distribution's parameters, and the least Q of the greedy action."""
        parameters = self.head("policy_head", weights, features)
        return parameters, self._read_critics(weights, features, self.distribution.greedy_sample(parameters)).min(0)

    def exploring_actor(self, n_uniform_steps: int, temperature: ScheduledValue = 1.0) -> Actor:
        """Returns an `Actor` that takes uniform random actions at first, and then samples from the policy.

        Args:
          n_uniform_steps: How many of a run's first steps are uniform.
          temperature: The scale of the noise afterwards. For a deterministic actor it is the standard deviation of
            added noise.
        """

        def explore(key: PRNGKeyArray, clocks: Clock) -> Array:
            (uniform_key, own_key), shape = jax.random.split(key), clocks.step.shape
            scale = jnp.vectorize(lambda step: value_at(temperature, clocks._replace(step=step)))(clocks.step)
            return jnp.where(
                clocks.step[..., None, None] < n_uniform_steps,
                self.distribution.draw_uniform_noise(uniform_key, shape),
                scale[..., None, None] * self.distribution.draw_noise(own_key, shape),
            )

        return self.actor()._replace(explore=explore)

    def _read_critics(
        self, weights: Tree, features: Mapping[str, Features], samples: Array, key: PRNGKeyArray | None = None
    ) -> Array:
        # The towers have taken the key's first numbers.
        keys = [key if key is None else jax.random.fold_in(key, 2 + index) for index in range(len(self._critics))]
        pairs = zip(self._critics, keys, strict=True)
        return jnp.stack([self.head(name, weights, features, samples, own_key) for name, own_key in pairs])
