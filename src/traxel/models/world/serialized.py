"""A language model of observations and actions, and its torso as a policy's body."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.adapters import instantiate
from traxel.models.model import Tree
from traxel.models.sequence.language_model import Embedding
from traxel.models.sequence.transformer import Cache, TransformerDecoder, TransformerLM
from traxel.models.world.own.network import OwnNetwork
from traxel.models.world.ranges import check_spaces
from traxel.models.world.serializer import interleave
from traxel.models.world.symbols import LogitsTorso, SymbolTorso, check_is_causal, count_tokens, vocab_size_of
from traxel.models.world.torso import FITTED, OptionalSpaces, Ranges, declare_ranges, spaces_of
from traxel.models.world.world_model import Imagined, Steps, WorldModel
from traxel.settings import checks
from traxel.settings.checks import Count, Fraction
from traxel.settings.describe import arguments_of
from traxel.settings.documentation import documented

Features = Float[Array, "batch d_model"]

_MARK_SIZE = 1.5
_N_SMOOTH_STRETCHES = 10
_OWN_SHARE = 0.15  # Choices share the symbols, and must be told apart.

_PRECISION = """
Args:
  precision: The digits that each element of a Box is written with.
"""


@documented(WorldModel, _PRECISION)
class SerializedPolicy(TransformerDecoder, SymbolTorso):
    """A policy's body that reads the latest observations and actions as tokens: the torso of a `SerializedModel`.

    Attributes:
      vocab_size: The base of the digits that numbers are written in.
    """

    architecture: ClassVar[type] = TransformerDecoder
    reads_actions: ClassVar[bool] = True

    vocab_size: Count = 64
    dropout: Fraction = 0.0
    precision: Count = 2
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None

    def setup(self) -> None:
        declare_ranges(self)

    @property
    def history_length(self) -> int:
        return 4

    def __call__(self, inputs: Steps, train: bool = False) -> Features:
        tokens, n_tokens = self.tokens(inputs)
        return pick(self.extend(tokens, None, train)[0], n_tokens - 1)

    @linen.nowrap
    def _embedding(self, vocab_size: int) -> Embedding:
        return Embedding(vocab_size, self.d_model, _smooth_rows, name="input")

    @linen.nowrap
    def _first_positions(self, key: PRNGKeyArray) -> Float[Array, "max_len d_model"]:
        """All elements share the symbols, so each place in a step gets a strong mark, or rare values get swapped."""
        marks = _MARK_SIZE * jax.random.normal(key, (self.n_tokens(2) - self.n_tokens(1), self.d_model))
        return super()._first_positions(key) + marks[np.arange(self.max_len) % len(marks)]

    def read_step(
        self, layers: Tree, n_before: Int[Array, " batch"], action: Array, observation: Tree
    ) -> tuple[Features, Tree]:
        """Adds one step to the layers of a cache that holds `n_before`."""
        observed, acted = self.symbols(observation, action)
        n_for_action, is_first = acted.shape[1], n_before == 0
        as_later = jnp.concatenate([acted, observed], axis=1)
        as_first = jnp.pad(observed, [(0, 0), (1, n_for_action - 1)])
        start = jnp.where(is_first, 0, self.n_tokens(n_before))
        hidden, cache = self.extend(jnp.where(is_first[:, None], as_first, as_later), Cache(layers, start))
        assert cache
        return pick(hidden, jnp.where(is_first, observed.shape[1], as_later.shape[1] - 1)), cache.layers


def _check_language_model(name: str, value: Any) -> TransformerLM | OwnNetwork:
    model = value if isinstance(value, OwnNetwork) else instantiate(name, value)
    return model if isinstance(model, TransformerLM | OwnNetwork) else OwnNetwork(model)


@documented(_PRECISION)
class SerializedModel(WorldModel):
    """A world model that predicts each observation token by token, and from its last the reward and the termination.

    Attributes:
      seq_model (module): A language model, whose vocabulary size is the base of the digits. Only a `TransformerLM` has
        a cache, and a torso for a policy.
      significance_decay: Each digit's weight in the loss, as a fraction of that of the digit before it.
    """

    seq_model: Annotated[Any, _check_language_model]
    precision: Count = 2
    significance_decay: Fraction = 0.7

    def setup(self) -> None:
        if isinstance(self.seq_model, OwnNetwork):
            vocab_size = vocab_size_of(self.seq_model, self._blank_tokens(self.window or 2))
            self.torso: Any = LogitsTorso(self.seq_model, vocab_size, self.precision, **self.torso_arguments)
            self.head: Any = lambda logits: logits
        else:
            self.torso = self.body()
            self.head = linen.Dense(self.seq_model.vocab_size, kernel_init=_smooth_columns)
        if self.predicts_outcomes:
            self.outcome_head = linen.Dense(2)
            self.variable(FITTED, "reward", jnp.arange, 2.0)

    @linen.nowrap
    def body(self) -> SerializedPolicy | None:
        if isinstance(self.seq_model, OwnNetwork):
            return None
        sizes = arguments_of(self.seq_model)
        return SerializedPolicy(**sizes, precision=self.precision, **self.torso_arguments, parent=None)

    @linen.nowrap
    def suited_to(self, spaces: Any, window: int) -> Self:
        suited = super().suited_to(spaces, window)
        if isinstance(self.seq_model, OwnNetwork) and self.window is None:
            tokens = suited.network_inputs(suited.blank_inputs())
            vocab_size_of(self.seq_model, tokens)
            check_is_causal(self.seq_model, tokens.shape[1])
        return suited

    @linen.nowrap
    def network_inputs(self, inputs: Tree) -> Tree:
        return self._blank_tokens(self._steps_in(inputs)[1].shape[1])

    @linen.nowrap
    def _blank_tokens(self, n_steps: int) -> Any:
        return np.zeros((1, count_tokens(spaces_of(self), self.precision, n_steps)), np.int32)

    @property
    def history_length(self) -> int:
        assert self.window
        return self.window - self.window % 2

    @property
    def has_noise(self) -> bool:
        return True

    @property
    def needs_context(self) -> bool:
        return False

    def __call__(self, inputs: Any, train: bool = False) -> dict[str, Array]:
        symbols, actions = self.torso.symbols(*self._steps_in(inputs))
        _, n_steps, n_symbols = symbols.shape
        hidden, _ = self.torso.extend(interleave(actions, symbols), None, train)
        by_step = jnp.pad(hidden, [(0, 0), (0, actions.shape[2] - 1), (0, 0)]).reshape(
            hidden.shape[0], n_steps, -1, hidden.shape[2]
        )
        logits = self.head(by_step[:, :, :n_symbols])
        weights = (self.significance_decay ** self.torso.serializers()[0].significance_map).astype(np.float32)[
            None, None
        ]
        is_target = jax.nn.one_hot(symbols, logits.shape[-1], dtype=bool)
        losses = -jnp.where(is_target, jax.nn.log_softmax(logits.astype(jnp.float32)), 0).sum(axis=-1)
        outputs = {
            "logits": logits,
            "symbols": symbols,
            "weights": jnp.broadcast_to(weights, symbols.shape),
            "observation_loss": (weights * losses).sum(axis=-1) / weights.sum(),
        }
        features = self.judged(by_step[:, :, 0], by_step[:, :, n_symbols])
        return outputs | (self.scaled_outcomes(self.outcome_head(features)) if self.predicts_outcomes else {})

    @linen.nowrap
    def imagine(self, variables: Tree, past: Steps, action: Array, key: PRNGKeyArray, temperature: Any) -> Imagined:
        """Reads the past in one pass, and then each new symbol alone."""
        call: Any = functools.partial(self.apply, variables)
        serializer, _ = call(method=lambda model: model.torso.serializers())
        hidden, cache = call(past.followed_by(action, past.latest), method=lambda model, steps: model.torso.read(steps))
        cache = cache._replace(length=cache.length - serializer.representation_length)

        def draw(carried: tuple[Features, Cache], inputs: tuple[PRNGKeyArray, Array]) -> tuple[Tree, Array]:
            (features, cache), (key, n_options) = carried, inputs
            logits = call(method=lambda model: model.head(features))
            scores = logits + temperature * jax.random.gumbel(key, logits.shape)
            symbol = jnp.where(jnp.arange(scores.shape[1])[None] < n_options, scores, -jnp.inf).argmax(axis=1)
            hidden, cache = call(method=lambda model: model.torso.extend(symbol[:, None], cache))
            return (hidden[:, 0], cache), symbol

        chances = jax.random.split(key, serializer.representation_length), serializer.n_options
        before = pick(hidden, cache.length - 1)
        (after, _), symbols = jax.lax.scan(draw, (before, cache), chances)
        if not self.predicts_outcomes:
            outcomes = {"reward": jnp.zeros(len(action)), "termination_logit": jnp.full(len(action), -jnp.inf)}
        else:
            features = self.judged(before, after)
            outcomes = call(method=lambda model: model.scaled_outcomes(model.outcome_head(features)))
        return Imagined.of(serializer.deserialize(symbols.T), outcomes)


@documented()
class TimeSeriesModel(SerializedModel):
    """A `SerializedModel` of one number, with no actions, rewards or terminations.

    Attributes:
      low: The lowest value of the series.
      high: The highest value of the series.
    """

    low: Annotated[float, checks.number()] = 0.0
    high: Annotated[float, checks.number()] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low >= self.high:
            raise UsageError(f"TimeSeriesModel.low is {self.low}, and high {self.high}. Make high the larger.")
        object.__setattr__(
            self, "spaces", check_spaces("spaces", (spaces.Box(self.low, self.high, ()), spaces.Discrete(1)))
        )

    @property
    def predicts_outcomes(self) -> bool:
        return False

    @property
    def has_own_bounds(self) -> Any:
        return np.ones(1, bool)

    @linen.nowrap
    def _steps_in(self, inputs: Any) -> tuple[Array, Array]:
        series = inputs["observations"] if isinstance(inputs, Mapping) else inputs
        return series, jnp.zeros(series.shape, jnp.int32)


def _smooth_rows(key: PRNGKeyArray, shape: tuple[int, int], dtype: Any = jnp.float32) -> Array:
    """Neighbouring bins start alike, so that one which the data seldom shows is not a stranger."""
    bins = np.linspace(0, _N_SMOOTH_STRETCHES, shape[0])
    blur = np.exp(-np.square(bins[:, None] - bins[None]))
    blur = blur / np.linalg.norm(blur, axis=1, keepdims=True) + _OWN_SHARE * np.eye(shape[0])
    return (blur @ jax.random.normal(key, shape)).astype(dtype)


def _smooth_columns(key: PRNGKeyArray, shape: tuple[int, int], dtype: Any = jnp.float32) -> Array:
    return _smooth_rows(key, (shape[1], shape[0]), dtype).T / shape[0] ** 0.5


def pick(hidden: Float[Array, "batch tokens d_model"], places: Int[Array, " batch"]) -> Features:
    """By a mask, since the gradient of an index is a scatter, which is slow."""
    return jnp.where(jax.nn.one_hot(places, hidden.shape[1], dtype=bool)[..., None], hidden, 0).sum(axis=1)
