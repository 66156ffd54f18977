"""A world model of the user's own architecture: the scaling, the loss and the sampling round their network."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.adapters import as_model
from traxel.models.model import Model, Tree
from traxel.models.network import StockNetwork
from traxel.models.world.changes import n_features
from traxel.models.world.ensemble import Forecast
from traxel.models.world.own.network import OwnNetwork
from traxel.models.world.own.protocol import check_is_causal, check_outputs
from traxel.models.world.torso import OptionalSpaces, Ranges, Torso, declare_moments, declare_ranges, standardized
from traxel.models.world.world_model import Imagined, Steps, WorldModel, at_time, for_each_step
from traxel.settings.checks import Count


def as_world_model(module: Any) -> WorldModel:
    """Takes what `instantiate` returns. `suited_to` holds a user's network to the protocol."""
    return module if isinstance(module, WorldModel) else OwnWorldModel(OwnNetwork(module))


def features_alone(module: Any) -> Model:
    model = as_model(module)

    def apply(*arguments: Any) -> tuple[Tree, Tree]:
        outputs, state = model.apply(*arguments)
        return {"features": outputs["features"]}, state

    return Model(model.init, apply)


class OwnTorso(StockNetwork, Torso):
    """The user's network behind its scaling. As a policy's body, it gives the network's `features`."""

    takes_image: ClassVar[bool] = True

    network: OwnNetwork
    window: Count
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None

    def setup(self) -> None:
        declare_ranges(self)
        declare_moments(self)

    def __call__(self, inputs: Tree, train: bool = False) -> Float[Array, "*batch width"]:
        """An export takes sequences of one length, so each observation begins one. Dropout stays off."""
        scaled, blank = standardized(self, inputs), self.network_inputs(inputs)
        rows = scaled.reshape(-1, 1, scaled.shape[-1])
        sequences = {name: jnp.zeros((rows.shape[0], *leaf.shape[1:]), leaf.dtype) for name, leaf in blank.items()}
        sequences["observations"] += rows
        return self._run(sequences, False)["features"][:, 0].reshape(*scaled.shape[:-1], -1)

    def predict(self, observations: Tree, actions: Array, train: bool) -> dict[str, Array]:
        """Takes sequences, with the action that came after each observation."""
        scaled = {"observations": standardized(self, observations), "actions": self.serializers()[1].features(actions)}
        return self._run(scaled, train)

    @linen.nowrap
    def network_inputs(self, inputs: Tree) -> Tree:
        widths = zip(("observations", "actions"), map(n_features, self.spaces), strict=True)
        return {name: np.zeros((1, self.window - 1, width), np.float32) for name, width in widths}

    @linen.compact
    def _run(self, inputs: Tree, train: bool) -> dict[str, Array]:
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), dict(self.network.call_in(self, inputs, train)))


class OwnWorldModel(WorldModel):
    """`suited_to` fills in the names of the network's `outputs`, and its `n_members`."""

    takes_image: ClassVar[bool] = True

    network: OwnNetwork
    outputs: tuple[str, ...] = ()
    n_members: Count = 1

    def setup(self) -> None:
        self.declare_scales()
        self.torso = self._unbound_torso()

    @property
    def has_disagreement(self) -> bool:
        return self.n_members > 1

    @property
    def has_noise(self) -> bool:
        return self.has_disagreement or "log_variance" in self.outputs or super().has_noise

    @linen.nowrap
    def body(self) -> OwnTorso | None:
        if "features" not in self.outputs:
            return None
        return self._unbound_torso().clone(network=self.network.encoder or self.network)

    @linen.nowrap
    def network_inputs(self, inputs: Tree) -> Tree:
        return self._unbound_torso().network_inputs(inputs)

    @linen.nowrap
    def suited_to(self, spaces: Any, window: int) -> Self:
        suited = super().suited_to(spaces, window)
        if self.outputs:
            return suited
        inputs = suited.network_inputs(None)
        shapes = check_outputs(self.network, inputs)
        check_is_causal(self.network, inputs)
        return suited.clone(outputs=tuple(sorted(shapes)), n_members=int(np.prod(shapes["change"][2:-1])))

    def __call__(self, inputs: Any, train: bool = False) -> dict[str, Array]:
        observations, actions = self._steps_in(inputs)
        before, after = at_time(observations, slice(-1)), at_time(observations, slice(1, None))
        return for_each_step(self._score, self.torso.predict(before, actions[:, 1:], train), before, after)

    @linen.nowrap
    def imagine(self, variables: Tree, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        return self.apply(variables, past, action, key, temperature, method="_follow")  # type: ignore[return-value]

    def _score(self, outputs: dict[str, Array], before: Tree, after: Tree) -> dict[str, Array]:
        forecast = self._forecast(outputs)
        return {"observation_loss": forecast.loss(before, after), **self._outcomes(outputs, forecast)}

    def _follow(self, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        observations, actions, n_real = past.followed_by(action, past.latest).from_the_start()
        sequences = self.torso.predict(at_time(observations, slice(-1)), actions[:, 1:], False)
        outputs = {name: values[jnp.arange(len(action)), n_real - 2] for name, values in sequences.items()}
        forecast = self._forecast(outputs)
        return Imagined.of(forecast.follow(past.latest, key, temperature), self._outcomes(outputs, forecast))

    def _forecast(self, outputs: dict[str, Array]) -> Forecast:
        given = (outputs[name] for name in ("change", "log_variance") if name in outputs)
        return Forecast(self.changes(), *(x.reshape(x.shape[0], self.n_members, -1) for x in given))

    def _outcomes(self, outputs: dict[str, Array], forecast: Forecast) -> dict[str, Array]:
        by_member = (outputs[name].reshape(outputs[name].shape[0], -1) for name in ("reward", "termination_logit"))
        pairs = jnp.stack(jnp.broadcast_arrays(*by_member), axis=-1)
        if self.has_disagreement:
            return self.scaled_outcomes(pairs) | {"disagreement": forecast.disagreement()}
        return self.scaled_outcomes(pairs[:, 0])

    @linen.nowrap
    def _unbound_torso(self) -> OwnTorso:
        assert self.window
        return OwnTorso(self.network, self.window, **self.torso_arguments, parent=None)
