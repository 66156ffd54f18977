"""A small world model of numbers, and its torso as a policy's body."""

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.mlp import MLP
from traxel.models.model import Tree
from traxel.models.network import Activation, Sizes
from traxel.models.world.changes import n_features
from traxel.models.world.torso import OptionalSpaces, Ranges, Torso, declare_ranges
from traxel.models.world.world_model import Imagined, Steps, WorldModel, at_time, for_each_step
from traxel.settings.checks import Count, Flag


class ScaledMLP(MLP, Torso):
    """An `MLP` over observations whose ranges are scaled to -1..1. The trainer fills in `spaces`."""

    architecture: ClassVar[type] = MLP

    out_activation: Flag = True
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None

    def setup(self) -> None:
        declare_ranges(self)

    @linen.compact
    def __call__(self, inputs: Tree, train: bool = False) -> Float[Array, "batch width"]:
        return super().__call__(self.serializers()[0].features(inputs), train)


class MLPWorldModel(WorldModel):
    """Predicts the next observation from the latest one and the action alone.

    Attributes:
      layer_widths, activation_fn: The torso's, which sees only an observation.
      head_width: The hidden layer of each head.
    """

    layer_widths: Sizes = (64, 64)
    activation_fn: Activation = "tanh"
    head_width: Count = 64

    def setup(self) -> None:
        self.declare_scales()
        self.torso = self.body()
        self.head = MLP((self.head_width, n_features(self.spaces.observation)), "silu")
        self.outcome_head = MLP((self.head_width, 2), "relu")

    @property
    def default_window(self) -> int:
        return 2

    @linen.nowrap
    def body(self) -> ScaledMLP:
        return ScaledMLP(
            self.layer_widths, self.activation_fn, kernel_init="orthogonal", **self.torso_arguments, parent=None
        )

    def __call__(self, inputs: Any, train: bool = False) -> dict[str, Array]:
        observations, actions = self._steps_in(inputs)
        before, after = at_time(observations, slice(-1)), at_time(observations, slice(1, None))
        return for_each_step(self._score, before, actions[:, 1:], after)

    @linen.nowrap
    def imagine(self, variables: Tree, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        return self.apply(variables, past.latest, action, key, temperature, method="_follow")  # type: ignore[return-value]

    def _score(self, before: Tree, action: Array, after: Tree) -> dict[str, Array]:
        situation = self._situation(before, action)
        loss = self.changes().loss(self.head(situation), before, after)
        return {"observation_loss": loss, **self._judge(situation, after)}

    def _follow(self, before: Tree, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        situation = self._situation(before, action)
        after = self.changes().follow(self.head(situation), before, key, temperature)
        return Imagined.of(after, self._judge(situation, after))

    def _situation(self, observation: Tree, action: Array) -> Array:
        return jnp.concatenate([self.torso(observation), self.torso.serializers()[1].features(action)], axis=1)

    def _judge(self, situation: Array, after: Tree) -> dict[str, Array]:
        return self.scaled_outcomes(self.outcome_head([situation, self.torso.serializers()[0].features(after)]))
