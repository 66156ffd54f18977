"""Torsos that read observations and actions as one sequence of symbols."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Array, Float, Int

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.network import StockNetwork
from traxel.models.sequence.language_model import Logits, Tokens
from traxel.models.sequence.transformer import Cache
from traxel.models.world.own.network import OwnNetwork, are_alike
from traxel.models.world.ranges import Spaces
from traxel.models.world.serializer import interleave
from traxel.models.world.torso import OptionalSpaces, Ranges, Torso, declare_ranges, serializers_of
from traxel.models.world.world_model import Steps
from traxel.settings.checks import Count


class SymbolTorso(StockNetwork, Torso):
    """A subclass has a `vocab_size` and a `precision`, and `start` and `extend` as a decoder has them."""

    def serializers(self: Any) -> list[Any]:
        return serializers_of(self, self.vocab_size, self.precision)

    def symbols(self, observations: Tree, actions: Array) -> tuple[Array, Array]:
        for_observations, for_actions = self.serializers()
        return for_observations.serialize(observations), for_actions.serialize(actions)

    def tokens(self, steps: Steps) -> tuple[Tokens, Int[Array, " batch"]]:
        """Also returns how many of each row count."""
        observations, actions = self.symbols(*steps.from_the_start()[:2])
        return interleave(actions, observations), self.n_tokens(steps.n_real)

    @linen.nowrap
    def n_tokens(self: Any, n_steps: Any) -> Any:
        return count_tokens(self.spaces, self.precision, n_steps)

    def read(self: Any, steps: Steps) -> tuple[Float[Array, "batch tokens width"], Cache]:
        """Fills a cache with the steps."""
        tokens, n_tokens = self.tokens(steps)
        hidden, cache = self.extend(tokens, self.start(*tokens.shape))
        return hidden, cache._replace(length=n_tokens)


class LogitsTorso(SymbolTorso):
    """Any language model, whose logits stand in for hidden states. Its cache is the tokens, which it reads anew."""

    network: OwnNetwork
    vocab_size: Count
    precision: Count
    observation_range: Ranges = None
    action_range: Ranges = None
    spaces: OptionalSpaces = None

    def setup(self) -> None:
        declare_ranges(self)

    @linen.nowrap
    def start(self, batch_size: int, length: int) -> Cache:
        return Cache(jnp.zeros((batch_size, length), jnp.int32), jnp.zeros(1, jnp.int32))  # type: ignore[arg-type]

    def extend(self, tokens: Tokens, cache: Any, train: bool = False) -> tuple[Logits, Cache | None]:
        if cache is None:
            return self._logits_after(tokens, train), None
        places = jnp.arange(len(tokens))[:, None], cache.length[:, None] + jnp.arange(tokens.shape[1])[None]
        whole = cache.layers.at[places].set(tokens.astype(jnp.int32))
        return self._logits_after(whole, train)[places], Cache(whole, cache.length + tokens.shape[1])

    @linen.compact
    def _logits_after(self, tokens: Tokens, train: bool) -> Logits:
        """A language model puts the leading 0 there itself, and does not read its last token."""
        return self.network.call_in(self, jnp.roll(tokens, -1, axis=1), train).astype(jnp.float32)


def count_tokens(spaces: Spaces, precision: int, n_steps: Any) -> Any:
    for_observation, for_action = (
        sum(leaf.size * (1 if leaf.is_discrete else precision) for leaf in each.leaves) for each in spaces
    )
    return 1 + n_steps * (for_observation + for_action) - for_action


def vocab_size_of(network: OwnNetwork, tokens: Any) -> int:
    logits = network.output_shapes(tokens)
    if getattr(logits, "shape", ())[:-1] != tokens.shape:
        raise UsageError(
            f"seq_model must map tokens, [batch, time], to logits, [batch, time, vocabulary], but for shape "
            f"{tokens.shape} gives {jax.tree.map(lambda leaf: leaf.shape, logits)}."
        )
    return logits.shape[-1]


def check_is_causal(network: OwnNetwork, length: int) -> None:
    tokens = np.zeros((2, length), np.int32)
    tokens[1, length // 2 :] = 1
    if not are_alike(network.probe(tokens)[:, : length // 2 + 1]):
        raise UsageError(
            "seq_model sees the token that it is to predict, or a later one. Shift its input one step to the right "
            "inside the model, and let it read only the past."
        )
