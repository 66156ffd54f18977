"""The part of a world model that can be a policy's body, and the ranges by which it scales its inputs."""

from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.network import ACTIVATIONS
from traxel.models.world.ranges import Spaces, check_ranges, check_spaces, given_entries, narrowed
from traxel.models.world.serializer import MAX_BINS, serializer_for
from traxel.settings.describe import arguments_of

FITTED = "fitted"
"""The collection of model state that is fitted to data once: ranges and scales."""

EXCEEDS = "observation_exceeds"
"""In a torso's fitted state: the bounds of the observation space that the data does not keep to."""

MOMENTS = "observation_moments"

Ranges = Annotated[Any, check_ranges]
OptionalSpaces = Annotated[Any, check_spaces]


class Torso(linen.Module):
    """A network that takes raw observations, and calls `declare_ranges` in its `setup`.

    A subclass has the fields `observation_range`, `action_range` and `spaces`, after its own.

    Attributes:
      architecture: The plain network that a policy's `model` may be, to give this torso's sizes alone.
      reads_actions: Whether it takes `Steps`. If not it takes observations, with an axis of time if its history is
        longer than 1.
      takes_image: Whether a lone Box of bytes with two axes or more is an image to it, with one range for all pixels.
    """

    architecture: ClassVar[type | None] = None
    reads_actions: ClassVar[bool] = False
    takes_image: ClassVar[bool] = False

    @property
    def history_length(self) -> int:
        """How many observations it sees as a policy's body, unless the policy's settings say."""
        return 1

    def fitted(self, name: str) -> Any:
        return self.get_variable(FITTED, name)

    def serializers(self) -> list[Any]:
        """Returns those of observations and of actions, whose `features` scale them. It must be bound."""
        return serializers_of(self, MAX_BINS, 1)


def declare_moments(module: Any) -> None:
    module.variable(FITTED, MOMENTS, lambda n: jnp.ones((2, n)).at[0].set(0), len(spaces_of(module).observation.low))


def standardized(module: Any, observations: Tree) -> Float[Array, "*batch features"]:
    """As a serializer's `features`, but each number in standard deviations from its mean. See `declare_moments`."""
    seen, (mean, deviation) = module.spaces.observation, module.get_variable(FITTED, MOMENTS)
    return (
        serializer_for(seen, MAX_BINS, 1)
        .within(jnp.stack([mean - deviation, mean + deviation]), True)
        .features(observations)
    )


def check_activations(torso: Any) -> None:
    """A world model is rebuilt from its arguments, since its export could only be called whole."""
    if any(map(callable, arguments_of(torso).values())):
        raise UsageError(f"The activation of a world model's torso must be one of {', '.join(ACTIVATIONS)}. Name one.")


def spaces_of(module: Any) -> Spaces:
    """Returns them with the module's ranges in place of their bounds."""
    if module.spaces is None:
        raise UsageError(
            f"{type(module).__name__} knows no spaces. Train it on episode_inputs, or as a policy's model."
        )
    observation, action = module.spaces
    return Spaces(
        narrowed(observation, "observation_range", module.observation_range),
        narrowed(action, "action_range", module.action_range),
    )


def has_given_range(module: Any) -> Any:
    """Returns whether `observation_range` sets each entry's bounds."""
    given = given_entries(module.spaces.observation, "observation_range", module.observation_range)
    return np.array([pair is not None for pair in given])


def declare_ranges(torso: linen.Module) -> None:
    spaces = spaces_of(torso)
    for name, value_range in spaces._asdict().items():
        torso.variable(FITTED, name, lambda n: jnp.ones((2, n)).at[0].set(-1), len(value_range.low))
    torso.variable(FITTED, EXCEEDS, jnp.zeros, (2, len(spaces.observation.low)), bool)


def serializers_of(torso: Any, vocab_size: int, precision: int) -> list[Any]:
    """Returns those of observations and of actions, for a torso that is bound to its variables."""
    for_observations, for_actions = (serializer_for(each, vocab_size, precision) for each in spaces_of(torso))
    follows_data = torso.get_variable(FITTED, EXCEEDS) & ~has_given_range(torso)[None]
    return [
        for_observations.within(torso.get_variable(FITTED, "observation"), follows_data),
        for_actions.within(torso.get_variable(FITTED, "action")),
    ]
