"""What every world model offers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.network import StockNetwork
from traxel.models.world import fitting
from traxel.models.world.changes import Changes, has_choices
from traxel.models.world.ranges import Range, Spaces, as_spaces, fixed_entries
from traxel.models.world.torso import EXCEEDS, FITTED, MOMENTS, OptionalSpaces, Ranges, check_activations, spaces_of
from traxel.settings.checks import Flag, OptionalCount

OF_THE_SAME_SPACES = (
    "Use a model of this environment. Bare arrays do not say their spaces: beside those, give episode_inputs env_name."
)


class Steps(NamedTuple):
    """The latest steps of a batch of episodes, [batch, time, ...], of which only the last `n_real` count.

    Each action is the one that led to the observation beside it, so the first that counts is never read.
    """

    observations: Tree
    actions: Any
    n_real: Int[Array, " batch"]

    @property
    def length(self) -> int:
        return self.actions.shape[1]

    @property
    def latest(self) -> Tree:
        """The last observation of each row."""
        return at_time(self.observations, -1)

    def from_the_start(self) -> Self:
        """Moves the steps that count to the front."""
        times = jnp.minimum(jnp.arange(self.length)[None] + self.length - self.n_real[:, None], self.length - 1)
        observations, actions = jax.tree.map(
            lambda x: jax.vmap(lambda row, at: row[at])(jnp.asarray(x), times), self[:2]
        )
        return self._replace(observations=observations, actions=actions)

    def followed_by(self, action: Any, observation: Tree) -> Self:
        observations, actions = jax.tree.map(
            lambda past, new: jnp.concatenate([past[:, 1:], new[:, None].astype(past.dtype)], axis=1),
            self[:2],
            (observation, action),
        )
        return type(self)(observations, actions, jnp.minimum(self.n_real + 1, self.length))


class Imagined(NamedTuple):
    """`disagreement` is zero unless the model `has_disagreement`."""

    observation: Tree
    reward: Float[Array, " batch"]
    termination_logit: Float[Array, " batch"]
    disagreement: Float[Array, " batch"]

    @classmethod
    def of(cls, observation: Tree, outcomes: Mapping[str, Array]) -> Self:
        """Takes what `scaled_outcomes` returns, with a disagreement if there is one. Of members it takes the mean."""
        reward, logit = (
            x.reshape(len(x), -1).mean(axis=1) for x in (outcomes["reward"], outcomes["termination_logit"])
        )
        return cls(observation, reward, logit, outcomes.get("disagreement", jnp.zeros_like(reward)))


class WorldModel(StockNetwork):
    """Maps {"observations", "actions"}, as in `Steps`, to what `world_model_loss` takes.

    Its `torso` holds the ranges, and can be the body of a policy.

    Attributes:
      observation_range (tuple | list | None): Bounds to use in place of the space's: `(low, high)`, or a list with that
        or None for each element. An element without one is fitted to the data, if it is unbounded or the data leaves
        its bounds.
      action_range (tuple | list | None): Bounds for the actions, in the form of `observation_range`.
      spaces (tuple | None): The observation and action spaces. The data or the trainer fills them in.
      window: The observations in one training sequence. The data fills it in.
      has_terminal_observations: False if the data lacks the observations after terminal steps, which the data says
        itself. The reward and the termination are then predicted without the next observation, whose stand-in would
        give each end away.
    """

    takes_image: ClassVar[bool] = False

    _: dataclasses.KW_ONLY
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None
    window: OptionalCount = None
    has_terminal_observations: Flag = True

    @linen.nowrap
    def body(self) -> Any:
        """Returns the `torso` as a module of its own, a `Torso`; or None if it cannot be a policy's body."""
        raise NotImplementedError

    @linen.nowrap
    def imagine(self, variables: Tree, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        """Returns what may follow an action. `past` has `window` steps, and the oldest is not read."""
        raise NotImplementedError

    @property
    def default_window(self) -> int:
        """For a trainer that cuts the sequences itself."""
        return 4

    @property
    def history_length(self) -> int:
        """How many observations its `body` should see."""
        return self.body().history_length

    @property
    def has_noise(self) -> bool:
        """Whether the temperature does anything."""
        return has_choices(self.spaces.observation)

    @property
    def has_disagreement(self) -> bool:
        return False

    @property
    def needs_context(self) -> bool:
        """Whether it can only go on from an observation, and not make up an episode's first."""
        return True

    @property
    def predicts_outcomes(self) -> bool:
        return True

    @property
    def has_own_bounds(self) -> Any:
        """Whether each entry of its observation space's bounds holds whatever the data."""
        return np.array(fixed_entries(self.spaces.observation))

    @property
    def torso_arguments(self) -> dict[str, Any]:
        """The fields that it shares with every `Torso`."""
        return {"observation_range": self.observation_range, "action_range": self.action_range, "spaces": self.spaces}

    @linen.nowrap
    def suited_to(self, spaces: Any, window: int) -> Self:
        given = as_spaces(spaces[0], spaces[1], self.takes_image)
        if self.spaces is not None and (problem := misfit(self.spaces, given)):
            raise UsageError(f"{type(self).__name__} does not fit the data: it {problem}. {OF_THE_SAME_SPACES}")
        if self.window not in (None, window):
            raise UsageError(
                f"{type(self).__name__}.window is {self.window}, and the data's is {window}. Leave it out."
            )
        suited = self.clone(spaces=self.spaces or given, window=window)
        if (body := suited.body()) is not None:
            check_activations(body)
        return suited

    @linen.nowrap
    def blank_inputs(self, n: int = 1) -> dict[str, Tree]:
        seen, acted = self.spaces
        return {"observations": seen.blank(n, self.window), "actions": acted.blank(n, self.window)}

    @linen.nowrap
    def fitted_state(
        self, state: Tree, observations: Tree, actions: Any, rewards: Any, next_observations: Tree
    ) -> Tree:
        """Takes transitions as NumPy arrays, and fills in those of the statistics that the model has declared."""
        statistics = self.statistics(observations, actions, rewards, next_observations)
        return state | {FITTED: jax.tree.map_with_path(lambda path, _: statistics[path[-1].key], state[FITTED])}

    @linen.nowrap
    def statistics(self, observations: Tree, actions: Any, rewards: Any, next_observations: Tree) -> dict[str, Any]:
        seen, acted = self.spaces
        both = jax.tree.map(lambda *parts: np.concatenate(parts), observations, next_observations)
        return {
            "observation": fitting.range_of(both, seen),
            "action": fitting.range_of(actions, acted),
            EXCEEDS: fitting.bounds_exceeded(both, seen) & ~self.has_own_bounds[None],
            MOMENTS: fitting.moments_of(both, seen),
            "reward": np.array([rewards.mean(), rewards.std() if np.ptp(rewards) else 1], np.float32),
            "change": fitting.usual_change(observations, next_observations, seen),
        }

    @linen.nowrap
    def reward_scale(self, variables: Tree) -> Float[Array, ""]:
        """The standard deviation of the rewards that it was fitted to."""
        return variables[FITTED]["reward"][1]

    def declare_scales(self) -> None:
        """For the `setup` of a model that uses `scaled_outcomes` and `changes`."""
        self.variable(FITTED, "reward", jnp.arange, 2.0)
        self.variable(FITTED, "change", jnp.ones, len(spaces_of(self).observation.low))

    def changes(self) -> Changes:
        return Changes.of(self.spaces.observation, self.get_variable(FITTED, "change"), self.torso.fitted(EXCEEDS))

    @linen.nowrap
    def judged(self, before: Tree, after: Tree) -> Tree:
        """Returns which of the two, on either side of a step, the reward and the termination may be read from."""
        return after if self.has_terminal_observations else before

    def scaled_outcomes(self, outputs: Float[Array, "*batch 2"]) -> dict[str, Array]:
        mean, scale = jnp.asarray(self.get_variable(FITTED, "reward"))
        return {
            "reward": mean + scale * outputs[..., 0],
            "reward_scale": jnp.broadcast_to(scale, outputs.shape[:-1]),
            "termination_logit": outputs[..., 1],
        }

    @linen.nowrap
    def _steps_in(self, inputs: Any) -> tuple[Tree, Array]:
        if not isinstance(inputs, Mapping) or set(inputs) != {"observations", "actions"}:
            raise UsageError(
                f"{type(self).__name__} takes a dict of observations and actions. Train it on episode_inputs."
            )
        return inputs["observations"], inputs["actions"]


def at_time(tree: Tree, time: int | slice) -> Tree:
    return jax.tree.map(lambda leaf: leaf[:, time], tree)


def for_each_step(predict: Callable[..., Mapping[str, Array]], *steps: Tree) -> dict[str, Array]:
    """Calls `predict` on all steps but a window's first as one batch, and returns its values as [batch, time].

    Each of `steps` is [batch, time - 1, ...]. Nothing is predicted of the first step.
    """
    n, n_steps = jax.tree.leaves(steps)[0].shape[:2]
    outputs = predict(*jax.tree.map(lambda leaf: leaf.reshape(n * n_steps, *leaf.shape[2:]), steps))
    return {
        name: _after_first(values.reshape(n, n_steps, *values.shape[1:]), name == "reward_scale")
        for name, values in outputs.items()
    }


def _after_first(values: Array, first: float) -> Array:
    return jnp.pad(values, [(0, 0), (1, 0), *[(0, 0)] * (values.ndim - 2)], constant_values=first)


def misfit(own: Spaces, other: Spaces) -> str | None:
    """Shows both sides if they differ. The bounds of a Box may, as long as the other has all the model's actions."""
    if list(map(_form, own)) == list(map(_form, other)) and _lies_within(own.action, other.action):
        return None
    (observed, acted), (seen, taken) = ([value_range.space() for value_range in each] for each in (own, other))
    return f"observes {observed} and acts in {acted}, but here they are {seen} and {taken}"


def _lies_within(inner: Range, outer: Range) -> bool:
    """Bounds that were inferred from logged values do, of the environment's."""
    (low, high), (lowest, highest) = (np.array([each.low, each.high], np.float32) for each in (inner, outer))
    return bool((low >= lowest).all() and (high <= highest).all())


def _form(value_range: Range) -> Any:
    return value_range.unflatten(x if x.is_discrete else (x.shape, x.is_image) for x in value_range.leaves)
