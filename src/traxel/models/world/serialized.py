"""A language model of observations and actions, and its torso as a policy's body."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.adapters import instantiate
from traxel.models.language_model import Embedding
from traxel.models.model import Tree
from traxel.models.transformer import Cache, TransformerDecoder, TransformerLM
from traxel.models.world.ranges import check_spaces
from traxel.models.world.serializer import interleave, serializer_for
from traxel.models.world.torso import FITTED, OptionalSpaces, Ranges, Torso, declare_ranges, serializers_of
from traxel.models.world.world_model import Imagined, Steps, WorldModel
from traxel.settings import checks
from traxel.settings.checks import Count, Fraction
from traxel.settings.describe import arguments_of

Features = Float[Array, "batch d_model"]

_MARK_SIZE = 1.5
_N_SMOOTH_STRETCHES = 10
_OWN_SHARE = 0.15  # Choices share the symbols, and must be told apart.


class SerializedPolicy(TransformerDecoder, Torso):
    """A policy's body that reads the latest observations and actions as symbols. It takes `Steps`.

    Attributes:
      precision, observation_range, action_range: As in `SerializedModel`.
      spaces: The trainer fills these in.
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

    def serializers(self) -> list[Any]:
        return serializers_of(self, self.vocab_size, self.precision)

    def symbols(self, observations: Tree, actions: Array) -> tuple[Array, Array]:
        for_observations, for_actions = self.serializers()
        return for_observations.serialize(observations), for_actions.serialize(actions)

    def tokens(self, steps: Steps) -> tuple[Int[Array, "batch tokens"], Int[Array, " batch"]]:
        """Also returns how many of each row count."""
        observations, actions = self.symbols(*steps.from_the_start()[:2])
        return interleave(actions, observations), self.n_tokens(steps.n_real)

    @linen.nowrap
    def n_tokens(self, n_steps: Any) -> Any:
        for_observation, for_action = (
            serializer_for(x, self.vocab_size, self.precision).representation_length for x in self.spaces
        )
        return 1 + n_steps * (for_observation + for_action) - for_action

    def read(self, steps: Steps) -> tuple[Float[Array, "batch tokens d_model"], Cache]:
        """Fills a cache with the steps."""
        tokens, n_tokens = self.tokens(steps)
        hidden, cache = self.extend(tokens, self.start(*tokens.shape))
        assert cache
        return hidden, cache._replace(length=n_tokens)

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


def _check_language_model(name: str, value: Any) -> TransformerLM:
    if not isinstance(model := instantiate(name, value), TransformerLM):
        raise UsageError(f"{name} must be a TransformerLM, but is a {type(model).__name__}. In gin: @TransformerLM.")
    return model


class SerializedModel(WorldModel):
    """Predicts each observation symbol by symbol, and from its last symbol the reward and the termination.

    Attributes:
      seq_model: The `TransformerLM`, whose `vocab_size` is the digits' base.
      precision: Digits for each element of a Box.
      significance_decay: Each digit counts this much less in the loss than the one before it.
    """

    seq_model: Annotated[Any, _check_language_model]
    precision: Count = 2
    significance_decay: Fraction = 0.7

    def setup(self) -> None:
        self.torso = self.body()
        self.head = linen.Dense(self.seq_model.vocab_size, kernel_init=_smooth_columns)
        if self.predicts_outcomes:
            self.outcome_head = linen.Dense(2)
            self.variable(FITTED, "reward", jnp.arange, 2.0)

    @linen.nowrap
    def body(self) -> SerializedPolicy:
        sizes = arguments_of(self.seq_model)
        return SerializedPolicy(**sizes, precision=self.precision, **self.torso_arguments, parent=None)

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
        return outputs | (
            self.scaled_outcomes(self.outcome_head(by_step[:, :, n_symbols])) if self.predicts_outcomes else {}
        )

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
        (features, _), symbols = jax.lax.scan(draw, (pick(hidden, cache.length - 1), cache), chances)
        if not self.predicts_outcomes:
            outcomes = {"reward": jnp.zeros(len(action)), "termination_logit": jnp.full(len(action), -jnp.inf)}
        else:
            outcomes = call(method=lambda model: model.scaled_outcomes(model.outcome_head(features)))
        return Imagined.of(serializer.deserialize(symbols.T), outcomes)


class TimeSeriesModel(SerializedModel):
    """A model of one number from `low` to `high`, with no actions, rewards or ends. It takes bare series too."""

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
