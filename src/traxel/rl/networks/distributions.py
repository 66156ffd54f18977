"""A policy's distribution over each kind of action space.

Sampling is a pure function of noise that is drawn beforehand. Scaling the noise sets the temperature,
and zero noise gives the greedy action.
"""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl.spaces import Space, map_space

Parameters = Float[Array, "batch parameters"]
PerSample = Float[Array, " batch"]

FORBIDDEN = -1e30
"""The logit or Q value of an option that a mask forbids. It is finite, since 0 x infinity would spoil an entropy."""

_WIDEST_SCALED_RANGE = 1e6  # Wider bounds, such as the largest float, mean "unbounded".


class Distribution(abc.ABC):
    """A sample is flat, [batch, n], and is what the learner keeps; `to_action` puts it in the space.

    The parameters are the head's outputs, then the shared ones.

    Attributes:
      n_outputs: The width of the policy's head.
      n_shared: How many more parameters are weights of their own, the same in every state.
      noise_shape: The noise that one sample takes.
    """

    n_outputs: int
    n_shared = 0
    noise_shape: tuple[int, ...]

    def greedy_action(self, parameters: Parameters) -> Tree:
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

    def overshoot(self, parameters: Parameters) -> PerSample:
        """Half the squared distance by which the mean lies beyond the bounds, if it can."""
        return jnp.zeros(parameters.shape[0], parameters.dtype)

    @abc.abstractmethod
    def to_sample(self, actions: Tree) -> npt.NDArray[Any]:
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
    def to_action(self, sample: Array) -> Tree: ...


def distribution_for(space: Space, is_masked: bool = False) -> Distribution:
    if is_masked:
        return MaskedCategorical(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return Joint(map_space(distribution_for, space))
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
        return table if self._is_option.all() else jnp.where(self._is_option[None], table, FORBIDDEN)

    def _log_probs(self, parameters: Parameters) -> Float[Array, "batch choice option"]:
        return jax.nn.log_softmax(self._without_padding(self._table(parameters)))


class MaskedCategorical(Categorical):
    """An option whose logit is `FORBIDDEN` is never sampled, however large the noise."""

    def sample(self, parameters: Parameters, noise: Array) -> Array:
        table = self._without_padding(self._table(parameters))
        scores = jnp.where(table <= FORBIDDEN, -jnp.inf, jnp.maximum(table + noise, jnp.finfo(jnp.float32).min))
        return scores.argmax(axis=-1).astype(jnp.int32)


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
        mean, _ = jnp.split(parameters, 2, axis=1)
        return (jnp.where(self._is_scaled, jax.nn.relu(jnp.abs(mean) - 1), 0) ** 2).sum(axis=1) / 2


class Joint(Distribution):
    """Independent parts, for Dict and Tuple. It takes their distributions, nested as the actions are.

    The parts' outputs, shared parameters, noise and samples each lie end to end, with a Dict's keys in sorted order.
    A sample is float32, which holds the index of a choice exactly.
    """

    def __init__(self, parts: Tree) -> None:
        self._structure: Any = jax.tree.structure(parts)
        self._parts: list[Distribution] = jax.tree.leaves(parts)
        self.n_outputs = sum(part.n_outputs for part in self._parts)
        self.n_shared = sum(part.n_shared for part in self._parts)
        self.noise_shape = (sum(math.prod(part.noise_shape) for part in self._parts),)

    def draw_noise(self, key: PRNGKeyArray, batch_shape: tuple[int, ...]) -> Array:
        drawn = [part.draw_noise(jax.random.fold_in(key, index), batch_shape) for index, part in enumerate(self._parts)]
        return jnp.concatenate([noise.reshape(*batch_shape, -1) for noise in drawn], axis=-1)

    def sample(self, parameters: Parameters, noise: Array) -> Array:
        noises = _cut(noise, [math.prod(part.noise_shape) for part in self._parts])
        samples = [
            part.sample(own, own_noise.reshape(noise.shape[0], *part.noise_shape))
            for (part, own), own_noise in zip(self._with_parameters(parameters), noises, strict=True)
        ]
        return jnp.concatenate([sample.astype(jnp.float32) for sample in samples], axis=1)

    def log_prob(self, parameters: Parameters, sample: Array) -> PerSample:
        pairs = zip(self._with_parameters(parameters), self._samples(sample), strict=True)
        return _total([part.log_prob(own, own_sample) for (part, own), own_sample in pairs])

    def entropy(self, parameters: Parameters) -> PerSample:
        return _total([part.entropy(own) for part, own in self._with_parameters(parameters)])

    def overshoot(self, parameters: Parameters) -> PerSample:
        return _total([part.overshoot(own) for part, own in self._with_parameters(parameters)])

    def to_action(self, sample: Array) -> Tree:
        pairs = zip(self._parts, self._samples(sample), strict=True)
        return self._structure.unflatten([part.to_action(own) for part, own in pairs])

    def to_sample(self, actions: Tree) -> npt.NDArray[Any]:
        pairs = zip(self._parts, self._structure.flatten_up_to(actions), strict=True)
        return np.concatenate([part.to_sample(own) for part, own in pairs], axis=1, dtype=np.float32)

    def _with_parameters(self, parameters: Parameters) -> list[tuple[Distribution, Parameters]]:
        pieces = _cut(parameters, [part.n_outputs for part in self._parts] + [part.n_shared for part in self._parts])
        return [
            (part, jnp.concatenate([outputs, shared], axis=1) if part.n_shared else outputs)
            for part, outputs, shared in zip(self._parts, pieces, pieces[len(self._parts) :], strict=False)
        ]

    @functools.cached_property
    def _blanks(self) -> list[npt.NDArray[Any]]:
        return [part.blank_sample() for part in self._parts]

    def _samples(self, sample: Array) -> list[Array]:
        pieces = _cut(sample, [blank.shape[1] for blank in self._blanks])
        return [piece.astype(blank.dtype) for piece, blank in zip(pieces, self._blanks, strict=True)]


def _cut(batch: Array, widths: Sequence[int]) -> list[Array]:
    return [batch[:, start:end] for start, end in itertools.pairwise(itertools.accumulate(widths, initial=0))]


def _total(terms: Sequence[PerSample]) -> PerSample:
    return sum(terms[1:], terms[0])


def _round_towards(bound: Any, other_bound: Any) -> Any:
    """Returns a float32 bound that is inside the float64 range: the nearest one may lie just outside."""
    nearest = bound.astype(np.float32)
    is_outside = np.sign(nearest - bound) * np.sign(other_bound - bound) < 0
    return np.where(is_outside, np.nextafter(nearest, other_bound.astype(np.float32)), nearest)
