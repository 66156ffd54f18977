"""A small world model of numbers, and its torso as a policy's body."""

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import linen
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.mlp import MLP
from traxel.models.model import Tree
from traxel.models.network import Activation, Sizes
from traxel.models.world.changes import n_features
from traxel.models.world.ensemble import Forecast, StackedMLP
from traxel.models.world.torso import OptionalSpaces, Ranges, Torso, declare_moments, declare_ranges, standardized
from traxel.models.world.world_model import Imagined, Steps, WorldModel, at_time, for_each_step
from traxel.settings.checks import Count, Flag, OptionalCount
from traxel.settings.documentation import documented

_N_ENSEMBLE_LAYERS = 3


@documented(WorldModel)
class ScaledMLP(MLP, Torso):
    """An `MLP` over observations whose ranges are scaled to -1..1. It is the torso of an `MLPWorldModel`."""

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


@documented(MLP)
class MLPWorldModel(WorldModel):
    """A world model for vectors, which predicts the next step from the latest observation and the action.

    Attributes:
      layer_widths (list[int]): The widths of the torso's layers. The torso sees only an observation.
      head_width: The width of each head's hidden layers. MBPO's paper uses 200 for MuJoCo.
      n_members: Above 1, it is a probabilistic ensemble. Each member has heads of its own, and predicts a variance too.
      n_head_layers: The hidden layers of the head for observations; that for rewards and terminations has at most 2.
        None means 1, or 3 in an ensemble.
    """

    layer_widths: Sizes = (64, 64)
    activation_fn: Activation = "tanh"
    head_width: Count = 64
    n_members: Count = 1
    n_head_layers: OptionalCount = None

    def setup(self) -> None:
        self.declare_scales()
        self.torso = self.body()
        hidden = (self.head_width,) * (self.n_head_layers or (_N_ENSEMBLE_LAYERS if self.has_disagreement else 1))
        n_outputs = n_features(self.spaces.observation)
        if self.has_disagreement:
            declare_moments(self)
            self.head: linen.Module = StackedMLP(self.n_members, (*hidden, 2 * n_outputs))
            self.outcome_head: linen.Module = StackedMLP(self.n_members, (*hidden[:2], 2))
        else:
            self.head = MLP((*hidden, n_outputs), "silu")
            self.outcome_head = MLP((*hidden[:2], 2), "relu")

    @property
    def has_disagreement(self) -> bool:
        return self.n_members > 1

    @property
    def has_noise(self) -> bool:
        return self.has_disagreement or super().has_noise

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
        forecast = self._forecast(situation)
        return {"observation_loss": forecast.loss(before, after), **self._judge(situation, forecast, before, after)}

    def _follow(self, before: Tree, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        situation = self._situation(before, action)
        forecast = self._forecast(situation)
        after = forecast.follow(before, key, temperature)
        return Imagined.of(after, self._judge(situation, forecast, before, after))

    def _situation(self, observation: Tree, action: Array) -> Array:
        parts = [self.torso(observation), self.torso.serializers()[1].features(action)]
        if self.has_disagreement:  # Members that saw only the torso's bounded features would agree far from the data.
            parts.append(self._features(observation))
        return jnp.concatenate(parts, axis=1)

    def _features(self, observation: Tree) -> Array:
        if self.has_disagreement:
            return standardized(self, observation)
        return self.torso.serializers()[0].features(observation)

    def _forecast(self, situation: Array) -> Forecast:
        outputs = self.head(situation)
        if self.has_disagreement:
            return Forecast(self.changes(), *jnp.split(outputs, 2, axis=2))
        return Forecast(self.changes(), outputs[:, None])

    def _judge(self, situation: Array, forecast: Forecast, before: Tree, after: Tree) -> dict[str, Array]:
        features = jnp.concatenate([situation, self._features(self.judged(before, after))], axis=1)
        outcomes = self.scaled_outcomes(self.outcome_head(features))
        return outcomes | ({"disagreement": forecast.disagreement()} if self.has_disagreement else {})
