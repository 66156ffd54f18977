"""What every world model offers, and what its torso is."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.network import ACTIVATIONS, StockNetwork
from traxel.models.world.ranges import Spaces, bounds_exceeded, check_ranges, check_spaces, range_of
from traxel.models.world.serializer import Serializer
from traxel.settings.checks import OptionalCount
from traxel.settings.describe import arguments_of

FITTED = "fitted"
"""The collection of model state that is fitted to data once: ranges and scales."""

EXCEEDS = "observation_exceeds"
"""In a torso's fitted state: the bounds of the observation space that the data does not keep to."""

Ranges = Annotated[Any, check_ranges]
OptionalSpaces = Annotated[Any, check_spaces]


class Steps(NamedTuple):
    """The latest steps of a batch of episodes, [batch, time, ...], of which only the last `n_real` count.

    Each action is the one that led to the observation beside it, so the first that counts is never read.
    """

    observations: Any
    actions: Any
    n_real: Int[Array, " batch"]

    def from_the_start(self) -> Self:
        """Moves the steps that count to the front."""
        length = self.observations.shape[1]
        times = jnp.minimum(jnp.arange(length)[None] + length - self.n_real[:, None], length - 1)
        observations, actions = (jax.vmap(lambda row, at: row[at])(jnp.asarray(x), times) for x in self[:2])
        return self._replace(observations=observations, actions=actions)

    def followed_by(self, action: Any, observation: Any) -> Self:
        observations, actions = (
            jnp.concatenate([past[:, 1:], new[:, None].astype(past.dtype)], axis=1)
            for past, new in [(self.observations, observation), (self.actions, action)]
        )
        return type(self)(observations, actions, jnp.minimum(self.n_real + 1, observations.shape[1]))


class Imagined(NamedTuple):
    observation: Array
    reward: Float[Array, " batch"]
    termination_logit: Float[Array, " batch"]


class WorldModel(StockNetwork):
    """Maps {"observations", "actions"}, as in `Steps`, to what `world_model_loss` takes.

    Its `torso` can be the body of a policy.

    Attributes:
      observation_range, action_range: As a `Serializer`'s `ranges`. Elements without one are fitted to data, if
        they are unbounded or the data leaves their bounds.
      spaces, window: The two spaces, and the steps in a sequence of training. The data fills these in.
    """

    _: dataclasses.KW_ONLY
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None
    window: OptionalCount = None

    @linen.nowrap
    def body(self) -> Any:
        """Returns the `torso`, as a module of its own."""
        raise NotImplementedError

    @linen.nowrap
    def imagine(self, variables: Tree, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        """Returns what may follow an action. `past` has `window` steps, and the oldest is not read."""
        raise NotImplementedError

    @property
    def predicts_outcomes(self) -> bool:
        return True

    @property
    def has_own_bounds(self) -> bool:
        """Whether those of its observation space hold whatever the data, as choices and a user's ranges do."""
        return self.spaces.observation.is_discrete

    @linen.nowrap
    def suited_to(self, spaces: Any, window: int) -> Self:
        given = check_spaces("spaces", spaces)
        check_activations(self.body())
        if self.spaces is not None and (problem := misfit(self.spaces, given)):
            raise UsageError(f"{type(self).__name__} does not fit the data: it {problem}. Give it other data.")
        if self.window not in (None, window):
            raise UsageError(
                f"{type(self).__name__}.window is {self.window}, and the data's is {window}. Leave it out."
            )
        return self.clone(spaces=self.spaces or given, window=window)

    @linen.nowrap
    def fitted_state(self, state: Tree, observations: Any, actions: Any, rewards: Any, changes: Any) -> Tree:
        """Takes NumPy arrays. `changes` are the differences between observations in a row."""
        ranges = {
            "observation": range_of(observations, self.spaces.observation),
            "action": range_of(actions, self.spaces.action),
            EXCEEDS: bounds_exceeded(observations, self.spaces.observation) & (not self.has_own_bounds),
        }
        sizes = np.sqrt(np.mean(np.square(np.reshape(changes, (len(changes), -1)), dtype=np.float64), axis=0))
        scales = {
            "reward": np.array([rewards.mean(), rewards.std() if np.ptp(rewards) else 1], np.float32),
            "change": np.float32(np.where(sizes > 0, sizes, 1)),
        }
        return state | {FITTED: {name: ({"torso": ranges} | scales)[name] for name in state[FITTED]}}

    def scaled_outcomes(self, outputs: Float[Array, "*batch 2"]) -> dict[str, Array]:
        mean, scale = jnp.asarray(self.get_variable(FITTED, "reward"))
        return {
            "reward": mean + scale * outputs[..., 0],
            "reward_scale": jnp.full(outputs.shape[:-1], scale),
            "termination_logit": outputs[..., 1],
        }

    @linen.nowrap
    def _steps_in(self, inputs: Any) -> tuple[Array, Array]:
        if not isinstance(inputs, Mapping) or set(inputs) != {"observations", "actions"}:
            raise UsageError(
                f"{type(self).__name__} takes a dict of observations and actions. Train it on episode_inputs."
            )
        return inputs["observations"], inputs["actions"]


def misfit(own: Spaces, other: Any) -> str | None:
    """Shows both sides if they differ. The bounds of a Box observation may."""
    forms = [(s.observation if s.observation.is_discrete else s.observation.shape, s.action) for s in (own, other)]
    if forms[0] == forms[1]:
        return None
    (observed, acted), (seen, taken) = ([value_range.space() for value_range in each] for each in (own, other))
    return f"observes {observed} and acts in {acted}, but here they are {seen} and {taken}"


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
        observation.narrowed("observation_range", module.observation_range),
        action.narrowed("action_range", module.action_range),
    )


def has_given_range(module: Any) -> Any:
    """Returns whether `observation_range` sets each element's bounds."""
    ranges = module.observation_range or [None]
    return np.broadcast_to([pair is not None for pair in ranges], module.spaces.observation.size)


def declare_ranges(torso: linen.Module) -> None:
    spaces = spaces_of(torso)
    for name, value_range in spaces._asdict().items():
        torso.variable(FITTED, name, lambda size=value_range.size: jnp.ones((2, size)).at[0].set(-1))
    torso.variable(FITTED, EXCEEDS, jnp.zeros, (2, spaces.observation.size), bool)


def serializers_of(torso: Any, vocab_size: int, precision: int) -> list[Serializer]:
    """Returns those of observations and of actions, for a torso that is bound to its variables."""
    for_observations, for_actions = (Serializer(value_range, vocab_size, precision) for value_range in spaces_of(torso))
    follows_data = jnp.where(has_given_range(torso)[None], False, torso.get_variable(FITTED, EXCEEDS))
    return [
        for_observations.within(torso.get_variable(FITTED, "observation"), follows_data),
        for_actions.within(torso.get_variable(FITTED, "action")),
    ]
