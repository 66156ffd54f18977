"""A small world model of numbers, and its torso as a policy's body."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.mlp import MLP
from traxel.models.model import Tree
from traxel.models.network import Activation, Sizes
from traxel.models.world.serializer import MAX_BINS, Serializer
from traxel.models.world.world_model import (
    EXCEEDS,
    FITTED,
    Imagined,
    OptionalSpaces,
    Ranges,
    Steps,
    WorldModel,
    declare_ranges,
    serializers_of,
    spaces_of,
)
from traxel.settings.checks import Count, Flag


class ScaledMLP(MLP):
    """An `MLP` over observations whose ranges are scaled to -1..1. The trainer fills in `spaces`."""

    out_activation: Flag = True
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None

    def setup(self) -> None:
        declare_ranges(self)

    @linen.compact
    def __call__(self, inputs: Tree, train: bool = False) -> Float[Array, "batch width"]:
        return super().__call__(self.serializers()[0].features(inputs), train)

    def serializers(self) -> list[Serializer]:
        return serializers_of(self, MAX_BINS, 1)


class MLPWorldModel(WorldModel):
    """Predicts how a Box observation changes, from the latest one and the action alone, and without noise.

    Attributes:
      layer_widths, activation_fn: The torso's, which sees only an observation.
      head_width: The hidden layer of each head.
    """

    layer_widths: Sizes = (64, 64)
    activation_fn: Activation = "tanh"
    head_width: Count = 64

    def setup(self) -> None:
        observation = spaces_of(self).observation
        if observation.is_discrete:
            raise UsageError(
                f"MLPWorldModel needs Box observations, and these are {observation.space()}. Use SerializedModel."
            )
        self.torso = self.body()
        self.head = MLP((self.head_width, observation.size), "silu")
        self.outcome_head = MLP((self.head_width, 2), "relu")
        self.variable(FITTED, "reward", jnp.arange, 2.0)
        self.variable(FITTED, "change", jnp.ones, observation.size)

    @linen.nowrap
    def body(self) -> ScaledMLP:
        own = {name: getattr(self, name) for name in ("observation_range", "action_range", "spaces")}
        return ScaledMLP(self.layer_widths, self.activation_fn, kernel_init="orthogonal", **own, parent=None)

    def __call__(self, inputs: Any, train: bool = False) -> dict[str, Array]:
        observations, actions = self._steps_in(inputs)
        before, action, after = (
            x.reshape(-1, *x.shape[2:]) for x in (observations[:, :-1], actions[:, 1:], observations[:, 1:])
        )
        situation = self._situation(before, action)
        change = (after.astype(jnp.float32) - before).reshape(after.shape[0], -1) / self.get_variable(FITTED, "change")[
            None
        ]
        outputs = {
            "observation_loss": jnp.square(self.head(situation) - change).mean(axis=1),
            **self._judge(situation, after),
        }
        # Nothing is predicted of the first step.
        return {
            name: jnp.pad(
                x.reshape(observations.shape[0], -1), [(0, 0), (1, 0)], constant_values=name == "reward_scale"
            )
            for name, x in outputs.items()
        }

    @linen.nowrap
    def imagine(self, variables: Tree, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        return self.apply(variables, past.observations[:, -1], action, method="_follow")  # type: ignore[return-value]

    def _follow(self, before: Array, action: Array) -> Imagined:
        situation = self._situation(before, action)
        after = before + (self.head(situation) * self.get_variable(FITTED, "change")[None]).reshape(before.shape)
        space, unbounded = self.spaces.observation, np.array([[-np.inf], [np.inf]])
        bounds = jnp.where(self.torso.get_variable(FITTED, EXCEEDS), unbounded, np.array([space.low, space.high]))
        after = jnp.clip(after, *bounds.reshape(2, 1, *space.shape))
        outcomes = self._judge(situation, after)
        return Imagined(after, outcomes["reward"], outcomes["termination_logit"])

    def _situation(self, observation: Array, action: Array) -> Array:
        return jnp.concatenate([self.torso(observation), self.torso.serializers()[1].features(action)], axis=1)

    def _judge(self, situation: Array, after: Array) -> dict[str, Array]:
        return self.scaled_outcomes(self.outcome_head([situation, self.torso.serializers()[0].features(after)]))
