"""A policy's distribution over each kind of action space.

Sampling is a pure function of noise that is drawn beforehand. Scaling the noise sets the temperature,
and zero noise gives the greedy action.
"""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.rl.spaces import Space

Parameters = Float[Array, "batch parameters"]
PerSample = Float[Array, " batch"]

_WIDEST_SCALED_RANGE = 1e6  # Wider bounds, such as the largest float, mean "unbounded".


class Distribution(abc.ABC):
    """A sample is flat, [batch, n], and is what the learner keeps; `to_action` puts it in the space.

    Attributes:
      n_outputs: The width of the policy's head.
      n_shared: How many more parameters are weights of their own, the same in every state.
      noise_shape: The noise that one sample takes.
    """

    n_outputs: int
    n_shared = 0
    noise_shape: tuple[int, ...]

    def greedy_action(self, parameters: Parameters) -> Array:
        return self.to_action(self.greedy_sample(parameters))

    def greedy_sample(self, parameters: Parameters) -> Array:
        return self.sample(parameters, jnp.zeros((1, *self.noise_shape), jnp.float32))

    def blank_sample(self) -> npt.NDArray[Any]:
        """A batch of one."""
        parameters, noise = (
            np.zeros((1, *shape), np.float32) for shape in [(self.n_outputs + self.n_shared,), self.noise_shape]
        )
        shape = jax.eval_shape(self.sample, parameters, noise)
        return np.zeros(shape.shape, shape.dtype)

    @abc.abstractmethod
    def to_sample(self, actions: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """The inverse of `to_action`, on the host, for actions from a dataset."""

    @abc.abstractmethod
    def draw_noise(self, key: PRNGKeyArray, batch_shape: tuple[int, ...]) -> Array: ...

    @abc.abstractmethod
    def sample(self, parameters: Parameters, noise: Array) -> Array: ...

    @abc.abstractmethod
    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample: ...

    @abc.abstractmethod
    def entropy(self, parameters: Parameters) -> PerSample: ...

    @abc.abstractmethod
    def to_action(self, sample: Array) -> Array: ...


def distribution_for(space: Space) -> Distribution:
    if isinstance(space, spaces.Box):
        return Gaussian(space)
    return Bernoulli(space) if isinstance(space, spaces.MultiBinary) else Categorical(space)


class Categorical(Distribution):
    """Independent choices, for Discrete and MultiDiscrete. The parameters are their logits, end to end."""

    def __init__(self, space: Any) -> None:
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        self.n_outputs = int(sizes.sum())
        self._shape, self._starts = space.shape, np.ravel(space.start).astype(np.int32)
        # The choices form a table, padded to the widest.
        options = np.arange(sizes.max())
        self._is_option = options < sizes[:, None]
        self._columns = np.where(self._is_option, (np.cumsum(sizes) - sizes)[:, None] + options, 0)
        self.noise_shape = self._is_option.shape

    def draw_noise(self, key: PRNGKeyArray, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*batch_shape, *self.noise_shape), jnp.float32)

    def sample(self, parameters: Parameters, noise: Array) -> Array:
        return self._without_padding(self._table(parameters) + noise).argmax(axis=-1).astype(jnp.int32)

    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample:
        # A mask, not an index: the gradient of an index is a scatter, which is slow.
        is_chosen = jax.nn.one_hot(sample, self._is_option.shape[1], dtype=bool)
        return jnp.where(is_chosen, self._log_probs(parameters), 0).sum(axis=(1, 2))

    def entropy(self, parameters: Parameters) -> PerSample:
        log_probs = self._log_probs(parameters)
        return -(jnp.exp(log_probs) * log_probs).sum(axis=(1, 2))

    def to_action(self, sample: Array) -> Array:
        return (sample + self._starts[None]).reshape(sample.shape[0], *self._shape)

    def to_sample(self, actions: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return (actions.reshape(len(actions), -1) - self._starts).astype(np.int32)

    def _table(self, parameters: Parameters) -> Float[Array, "batch choice option"]:
        if self._is_option.all():
            return parameters.reshape(parameters.shape[0], *self._is_option.shape)
        return parameters[:, self._columns]

    def _without_padding(self, table: Array) -> Array:
        return table if self._is_option.all() else jnp.where(self._is_option[None], table, -1e30)

    def _log_probs(self, parameters: Parameters) -> Float[Array, "batch choice option"]:
        return jax.nn.log_softmax(self._without_padding(self._table(parameters)))


class Bernoulli(Distribution):
    """Independent switches, for MultiBinary. The parameters are their logits."""

    def __init__(self, space: spaces.MultiBinary) -> None:
        self._shape = space.shape
        self.n_outputs = math.prod(space.shape)
        self.noise_shape = (self.n_outputs,)

    def draw_noise(self, key: PRNGKeyArray, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.logistic(key, (*batch_shape, self.n_outputs), jnp.float32)

    def sample(self, parameters: Parameters, noise: Array) -> Array:
        return parameters + noise > 0

    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample:
        return jax.nn.log_sigmoid(jnp.where(sample, parameters, -parameters)).sum(axis=1)

    def entropy(self, parameters: Parameters) -> PerSample:
        return (jax.nn.softplus(parameters) - parameters * jax.nn.sigmoid(parameters)).sum(axis=1)

    def to_action(self, sample: Array) -> Array:
        return sample.astype(jnp.int8).reshape(sample.shape[0], *self._shape)

    def to_sample(self, actions: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return actions.reshape(len(actions), -1).astype(bool)


class Gaussian(Distribution):
    """A diagonal Gaussian, for Box. The parameters are the means, then the log standard deviations.

    Samples from -1 to 1 span a bounded dimension, so that one setting suits every range.
    """

    def __init__(self, space: spaces.Box) -> None:
        self.n_outputs = self.n_shared = math.prod(space.shape)
        self._shape, self.noise_shape = space.shape, (self.n_outputs,)
        self._is_whole = space.dtype.kind != "f"
        self._dtype = np.dtype(np.int32 if self._is_whole else np.float32)
        limits = np.iinfo(np.int32) if self._is_whole else np.finfo(np.float32)
        low, high = (
            np.clip(x.astype(np.float64).reshape(1, -1), limits.min, limits.max) for x in (space.low, space.high)
        )
        self._is_scaled = is_scaled = high - low <= _WIDEST_SCALED_RANGE
        self._centre = np.where(is_scaled, (low + high) / 2, np.clip(0, low, high)).astype(np.float32)
        self._radius = np.where(is_scaled, (high - low) / 2, 1).astype(np.float32)
        self._low, self._high = _round_towards(low, high), _round_towards(high, low)

    def draw_noise(self, key: PRNGKeyArray, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, (*batch_shape, self.n_outputs), jnp.float32)

    def sample(self, parameters: Parameters, noise: Array) -> Array:
        mean, log_std = jnp.split(parameters, 2, axis=1)
        return mean + jnp.exp(log_std) * noise

    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample:
        mean, log_std = jnp.split(parameters, 2, axis=1)
        distance = (sample - mean) * jnp.exp(-log_std)
        return -(distance**2 / 2 + log_std + math.log(2 * math.pi) / 2).sum(axis=1)

    def entropy(self, parameters: Parameters) -> PerSample:
        _, log_std = jnp.split(parameters, 2, axis=1)
        return (log_std + math.log(2 * math.pi * math.e) / 2).sum(axis=1)

    def to_action(self, sample: Array) -> Array:
        action = sample * self._radius + self._centre
        # A run that has diverged stops at the end of its epoch; until then its actions must be legal.
        action = jnp.where(jnp.isnan(action), 0.0, jnp.round(action) if self._is_whole else action)
        action = jnp.clip(action, self._low, self._high)
        return action.astype(self._dtype).reshape(sample.shape[0], *self._shape)

    def to_sample(self, actions: npt.NDArray[Any]) -> npt.NDArray[Any]:
        radius = np.where(self._radius > 0, self._radius, 1)
        return ((actions.reshape(len(actions), -1) - self._centre) / radius).astype(np.float32)

    def overshoot(self, parameters: Parameters) -> PerSample:
        """Half the squared distance by which the mean lies beyond the bounds."""
        mean, _ = jnp.split(parameters, 2, axis=1)
        return (jnp.where(self._is_scaled, jax.nn.relu(jnp.abs(mean) - 1), 0) ** 2).sum(axis=1) / 2


def _round_towards(bound: Any, other_bound: Any) -> Any:
    """Returns a float32 bound that is inside the float64 range: the nearest one may lie just outside."""
    nearest = bound.astype(np.float32)
    is_outside = np.sign(nearest - bound) * np.sign(other_bound - bound) < 0
    return np.where(is_outside, np.nextafter(nearest, other_bound.astype(np.float32)), nearest)
