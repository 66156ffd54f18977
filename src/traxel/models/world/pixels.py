"""A convolutional world model of images, and its encoder as a policy's body."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.mlp import MLP, flatten_features
from traxel.models.model import Tree
from traxel.models.network import KERNEL_INITIALIZERS, StockNetwork
from traxel.models.world import frames
from traxel.models.world.changes import n_features
from traxel.models.world.continuous import MLPWorldModel
from traxel.models.world.frames import Layout, NextFrame, Patches, is_frame
from traxel.models.world.ranges import ValueRange, as_range, by_leaf
from traxel.models.world.torso import FITTED, OptionalSpaces, Ranges, Torso, declare_ranges, has_given_range, spaces_of
from traxel.models.world.world_model import Imagined, Steps, WorldModel, at_time, for_each_step
from traxel.settings import checks
from traxel.settings.checks import Count
from traxel.settings.documentation import documented

_SMALL_CHANNELS, _LARGE_CHANNELS = (16,), (48, 48)
_MOST_LEVELS = 256
_OUTCOME_WIDTH = 64
_SUMMARY_DROPOUT = 0.5


def _check_channels(name: str, value: Any) -> tuple[int, ...]:
    if not (channels := checks.tuple_of(checks.check_count)(name, value)):
        raise UsageError(f"{name} is empty. Give an entry for each convolution, such as (32, 32).")
    return channels


def _check_n_levels(name: str, value: Any) -> int:
    if (n_levels := checks.whole_number(2)(name, value)) > _MOST_LEVELS:
        raise UsageError(f"{name} is {n_levels:,}, and may be at most {_MOST_LEVELS}, one for each byte. Lower it.")
    return n_levels


Channels = Annotated[Any, checks.optional(_check_channels)]


def default_world_model(observation_space: Any) -> WorldModel:
    """A matrix is most often a table or a stack of vectors, unless it holds bytes."""
    leaves = as_range(observation_space).leaves
    has_images = any(is_frame(leaf) and (leaf.is_image or len(leaf.shape) == 3) for leaf in leaves)
    return PixelWorldModel() if has_images else MLPWorldModel()


class Encoding(NamedTuple):
    """`parts` has a map of features for each image of the observation, and a vector for each other leaf."""

    parts: list[Array]
    summary: Float[Array, "batch width"]


@documented(WorldModel)
class PixelEncoder(StockNetwork, Torso):
    """The torso of a `PixelWorldModel`: convolutions over each image, and a ReLU layer that joins all parts.

    Attributes:
      channels (list[int] | None): The channels of each 3x3 convolution. None means (16,) up to 21 pixels a side, and
        otherwise (48, 48). A larger image is first cut into square patches, at most 21 a side.
      width: The width of the joining layer.
      n_frames: How many of the latest observations it sees.
    """

    takes_image: ClassVar[bool] = True

    channels: Channels = None
    width: Count = 128
    n_frames: Count = 1
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None

    def setup(self) -> None:
        declare_ranges(self)
        if not (images := _images_of(self)):
            raise UsageError(
                f"A convolutional model needs an image of at least {frames.LEAST_SIDE}x{frames.LEAST_SIDE}, as [H, W], "
                f"[H, W, C] or [C, H, W], and {self.spaces.observation.space()} has none. Use MLPWorldModel or an MLP."
            )
        for index, leaf in images.items():
            self.variable(FITTED, f"range_{index}", jnp.asarray, frames.bounds_of(leaf))

    @property
    def history_length(self) -> int:
        return self.n_frames

    def __call__(self, inputs: Tree) -> Float[Array, "batch width"]:
        return self.encode(inputs).summary

    @linen.compact
    def encode(self, history: Tree) -> Encoding:
        parts = self.scale(history)
        for index, leaf in _images_of(self).items():
            for layer, n_channels in enumerate(_channels_for(self, leaf)):
                parts[index] = jax.nn.relu(_convolution(n_channels, f"conv_{index}_{layer}")(parts[index]))
        dense = linen.Dense(self.width, kernel_init=KERNEL_INITIALIZERS["orthogonal"], name="dense")
        return Encoding(parts, jax.nn.relu(dense(flatten_features(parts))))

    def scale(self, history: Tree) -> list[Array]:
        """Returns each image as patches, and each other leaf as a vector. Any axis of time joins the last."""
        space, parts = self.spaces.observation, []
        for index, (leaf, values) in enumerate(zip(space.leaves, space.flatten(history), strict=True)):
            steps = values.reshape(values.shape[0], -1, *leaf.shape)
            if is_frame(leaf):
                patches = Layout.of(leaf.shape).to_patches(frames.shares_of(steps, self.fitted(f"range_{index}")))
                # Next to the convolutions' zero padding, a channel of ones shows where the image ends.
                inside = jnp.ones_like(patches[:, 0, ..., :1])
                parts.append(jnp.concatenate([*jnp.unstack(patches, axis=1), inside], axis=-1))
            else:
                parts.append(flatten_features(self.serializers()[0].parts[index].features(steps)))
        return parts


class _FrameHead(linen.Module):
    """Scales and shifts each channel by what happens (FiLM, Perez et al., 2018), and gives `NextFrame` its outputs."""

    n_outputs: int

    @linen.compact
    def __call__(self, inputs: tuple[Patches, Array, Array]) -> Patches:
        features, step, summary = inputs
        n_channels = features.shape[-1]
        # What is local is learned first, and holds anywhere in the frame.
        modulation = linen.Dense(2 * n_channels, name="step")(step)
        modulation += linen.Dense(2 * n_channels, kernel_init=jax.nn.initializers.zeros, name="summary")(summary)
        scale, shift = jnp.split(modulation[:, None, None], 2, axis=-1)
        hidden = _convolution(n_channels, "conv")(jax.nn.relu(features * (1 + scale) + shift))
        return linen.Dense(self.n_outputs, name="levels")(jax.nn.relu(hidden))


class _OutcomeHead(linen.Module):
    """Looks for events anywhere in two frames in a row, so that a reward seen in one place is known in all."""

    channels: Sequence[int]

    @linen.compact
    def __call__(self, pairs: Sequence[Array], step: Array, summary: Array, train: bool) -> Float[Array, "batch 2"]:
        images, vectors = ([pair for pair in pairs if pair.ndim == ndim] for ndim in (4, 2))
        events = [
            jax.nn.relu(_convolution(n_channels, f"conv_{index}")(pair)).max(axis=(1, 2))
            for index, (pair, n_channels) in enumerate(zip(images, self.channels, strict=True))
        ]
        # The summary would learn each rare reward by heart, with the place where it was seen.
        summary = linen.Dropout(_SUMMARY_DROPOUT)(summary, deterministic=not train)
        return MLP((_OUTCOME_WIDTH, 2), name="join")([*events, *vectors, step, summary])


@documented(PixelEncoder)
class PixelWorldModel(WorldModel):
    """A world model for images, which predicts the next frame from the window's earlier ones and the action.

    An image is bytes or floats, as [H, W], [H, W, C] or [C, H, W], alone or beside other parts. Its prediction has no
    noise.

    Attributes:
      n_levels: How many values a channel of a pixel can change to, between the lowest and the highest in the data. At
        most 256.
    """

    takes_image: ClassVar[bool] = True

    channels: Channels = None
    width: Count = 128
    n_levels: Annotated[int, _check_n_levels] = 16

    def setup(self) -> None:
        self.declare_scales()
        self.torso = self.body()
        images = _images_of(self)
        for index, leaf in images.items():
            self.variable(FITTED, f"values_{index}", jnp.zeros, (Layout.of(leaf.shape).n_channels, self.n_levels))
        self.heads = [
            _FrameHead(frames.n_outputs(Layout.of(leaf.shape), self.n_levels))
            if index in images
            else MLP((self.width, n_features(leaf)), "silu")
            for index, leaf in enumerate(self.spaces.observation.leaves)
        ]
        self.outcome_head = _OutcomeHead([_channels_for(self, leaf)[-1] for leaf in images.values()])

    @property
    def default_window(self) -> int:
        """Two frames show how things move."""
        return 3

    @property
    def has_noise(self) -> bool:
        return any(leaf.is_discrete and not is_frame(leaf) for leaf in self.spaces.observation.leaves)

    @linen.nowrap
    def body(self) -> PixelEncoder:
        return PixelEncoder(self.channels, self.width, (self.window or 2) - 1, **self.torso_arguments, parent=None)

    @linen.nowrap
    def statistics(self, observations: Tree, actions: Any, rewards: Any, next_observations: Tree) -> dict[str, Any]:
        statistics, space = (
            super().statistics(observations, actions, rewards, next_observations),
            self.spaces.observation,
        )
        is_given = by_leaf(space, has_given_range(self))
        for index, leaf in _images_of(self).items():
            pair = space.flatten(observations)[index], space.flatten(next_observations)[index]
            value_range = frames.bounds_of(leaf) if is_given[index].any() else frames.fit_range(leaf, *pair)
            statistics[f"range_{index}"] = value_range
            statistics[f"values_{index}"] = frames.fit_values(leaf, *pair, value_range, self.n_levels)
        return statistics

    def __call__(self, inputs: Any, train: bool = False) -> dict[str, Array]:
        observations, actions = self._steps_in(inputs)
        n_frames, n_before = self.torso.n_frames, np.arange(1, actions.shape[1])
        # The first observation also stands for those before it, as it does for a policy.
        times = np.maximum(n_before[:, None] + np.arange(-n_frames, 0), 0)
        histories = jax.tree.map(lambda leaf: leaf[:, times], observations)
        n_real = jnp.broadcast_to(np.minimum(n_before, n_frames), actions[:, 1:].shape[:2])
        after = at_time(observations, slice(1, None))
        return for_each_step(functools.partial(self._score, train=train), histories, n_real, actions[:, 1:], after)

    @linen.nowrap
    def imagine(self, variables: Tree, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        n_real = jnp.minimum(past.n_real, past.length - 1)
        times = jnp.maximum(np.arange(1, past.length)[None], past.length - n_real[:, None])
        history = jax.tree.map(lambda leaf: jax.vmap(lambda row, at: row[at])(leaf, times), past.observations)
        return self.apply(variables, history, n_real, action, key, temperature, method="_follow")  # type: ignore[return-value]

    def _score(self, history: Tree, n_real: Array, action: Array, after: Tree, train: bool) -> dict[str, Array]:
        space, before = self.spaces.observation, at_time(history, -1)
        encoding, step = self.torso.encode(history), self._step_features(n_real, action)
        parts = zip(
            self._decoders(), self._outputs(encoding, step), space.flatten(before), space.flatten(after), strict=True
        )
        # A mean would drown the few pixels that move.
        loss = jnp.concatenate([decoder.losses(*arrays) for decoder, *arrays in parts], axis=1).sum(axis=1)
        return {"observation_loss": loss, **self._judge(before, after, step, encoding.summary, train)}

    def _follow(self, history: Tree, n_real: Array, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        space, before = self.spaces.observation, at_time(history, -1)
        encoding, step = self.torso.encode(history), self._step_features(n_real, action)
        keys = jax.random.split(key, len(space.leaves))
        parts = zip(self._decoders(), self._outputs(encoding, step), space.flatten(before), keys, strict=True)
        after = space.unflatten(decoder.follow(*arguments, temperature) for decoder, *arguments in parts)
        return Imagined.of(after, self._judge(before, after, step, encoding.summary, False))

    def _step_features(self, n_real: Int[Array, " batch"], action: Array) -> Array:
        """The number of real frames tells a repeated first one from a scene that stands still."""
        is_repeated = np.arange(1, self.torso.n_frames)[None] >= n_real[:, None]
        return jnp.concatenate([self.torso.serializers()[1].features(action), is_repeated], axis=1)

    def _outputs(self, encoding: Encoding, step: Array) -> list[Array]:
        return [head((part, step, encoding.summary)) for head, part in zip(self.heads, encoding.parts, strict=True)]

    def _decoders(self) -> list[Any]:
        """Returns for each leaf what reads its head's outputs."""
        decoders: list[Any] = list(self.changes().parts)
        for index, leaf in _images_of(self).items():
            values: Any = self.get_variable(FITTED, f"values_{index}")
            decoders[index] = NextFrame(leaf, self.torso.fitted(f"range_{index}"), values)
        return decoders

    def _judge(self, before: Tree, after: Tree, step: Array, summary: Array, train: bool) -> dict[str, Array]:
        pairs = self.torso.scale(
            jax.tree.map(lambda *both: jnp.stack(both, axis=1), before, self.judged(before, after))
        )
        return self.scaled_outcomes(self.outcome_head(pairs, step, summary, train))


def _images_of(module: Any) -> dict[int, ValueRange]:
    """By their place among the observation's leaves."""
    return {index: leaf for index, leaf in enumerate(spaces_of(module).observation.leaves) if is_frame(leaf)}


def _channels_for(module: Any, image: ValueRange) -> tuple[int, ...]:
    return module.channels or (_SMALL_CHANNELS if Layout.of(image.shape).patch_side == 1 else _LARGE_CHANNELS)


def _convolution(n_channels: int, name: str) -> linen.Conv:
    return linen.Conv(n_channels, (3, 3), kernel_init=jax.nn.initializers.he_normal(), name=name)
