"""Sampling and beam search, as pure functions of a model's step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from traxel.models.model import Tree
from traxel.models.sequence.language_model import Tokens

NO_END_TOKEN = -1

Step = Callable[[Tokens, Array, Tree], tuple[Float[Array, "batch vocabulary"], Tree]]
"""`(tokens, at, cache) -> (logits, cache)`, for the token at that position given those before it."""


class Sequences(NamedTuple):
    """Each row has a prompt before `start`, and what is generated lies from there to `end`.

    A search takes `end` as the limit. It returns an earlier one for a row whose end token stands there.
    """

    tokens: Tokens
    start: Int[Array, " batch"]
    end: Int[Array, " batch"]


def sample(
    step: Step,
    cache: Tree,
    first: Array,
    prompts: Sequences,
    end_token: Array,
    keys: PRNGKeyArray,
    temperature: Array,
    top_k: int | None,
) -> Sequences:
    """Takes argmax(logits + temperature x Gumbel noise) at each position from `first` on, with a key for each row."""

    def draw(carry: tuple[Array, Sequences, Tree]) -> tuple[Array, Sequences, Tree]:
        at, (tokens, start, end), cache = carry
        logits, cache = step(tokens, at, cache)
        if top_k and top_k < logits.shape[1]:
            logits = jnp.where(logits < jax.lax.top_k(logits, top_k)[0][:, -1:], -jnp.inf, logits)
        noise = jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, at), logits.shape[1:]))
        best = jax.lax.cond(temperature > 0, lambda: logits + temperature * noise(keys), lambda: logits).argmax(axis=1)
        is_free = (start <= at) & (at < end)
        tokens = tokens.at[:, at].set(jnp.where(is_free, best.astype(tokens.dtype), tokens[:, at]))
        return at + 1, Sequences(tokens, start, jnp.where(is_free & (best == end_token), at, end)), cache

    return jax.lax.while_loop(lambda carry: (carry[0] < carry[1].end).any(), draw, (first, prompts, cache))[1]


class _Beams(NamedTuple):
    at: Array
    tokens: Int[Array, "batch beam time"]
    log_probabilities: Float[Array, "batch beam"]
    cache: Tree
    best: Sequences
    best_score: Float[Array, " batch"]
    n_ended: Int[Array, " batch"]
    is_done: Bool[Array, " batch"]


def beam_search(
    step: Step, cache: Tree, first: Array, prompts: Sequences, end_token: Array, n_beams: int, length_penalty: Array
) -> Sequences:
    """Returns each row's hypothesis with the highest log-probability / length ** length_penalty.

    A hypothesis ends when it is among a step's `n_beams` best and has the end token, which counts in its length, or
    reaches the limit. A row stops when no beam can win any more, or when `n_beams` hypotheses have ended and no beam
    is ahead at its present length. `step` and `cache` have `n_beams` rows for each prompt.
    """
    n_prompts, length = prompts.tokens.shape
    rows, (_, start, limit) = jnp.arange(n_prompts), prompts

    def score(log_probability: Array, end: Array) -> Array:
        return log_probability / jnp.maximum(end - start, 1) ** length_penalty

    def grow(beams: _Beams) -> _Beams:
        at = beams.at
        logits, cache = step(beams.tokens.reshape(-1, length), at, beams.cache)
        vocabulary = jnp.arange(logits.shape[1])[None, None]
        is_free = start <= at
        forced = jnp.where(vocabulary == prompts.tokens[:, at, None, None], 0.0, -jnp.inf)
        chosen = jax.nn.log_softmax(logits).reshape(n_prompts, n_beams, -1)
        totals = beams.log_probabilities[..., None] + jnp.where(is_free[:, None, None], chosen, forced)

        # At most n_beams candidates have the end token, so twice as many hold enough that go on.
        totals, indices = jax.lax.top_k(totals.reshape(n_prompts, -1), min(2, logits.shape[1]) * n_beams)
        parents, new_tokens = jnp.divmod(indices, logits.shape[1])
        tokens = beams.tokens[rows[:, None], parents].at[:, :, at].set(new_tokens.astype(beams.tokens.dtype))
        has_end_token = is_free[:, None] & (new_tokens == end_token)

        ends = (has_end_token | (at + 1 == limit)[:, None]) & ~beams.is_done[:, None]
        ended = jnp.where(ends, totals, -jnp.inf)[:, :n_beams]
        leader, leading_score = ended.argmax(axis=1), score(ended.max(axis=1), at + 1)
        is_better = leading_score > beams.best_score
        best = Sequences(
            jnp.where(is_better[:, None], tokens[rows, leader], beams.best.tokens),
            start,
            jnp.where(is_better, at + 1 - has_end_token[rows, leader], beams.best.end),
        )
        best_score = jnp.maximum(beams.best_score, leading_score)
        n_ended = beams.n_ended + jnp.isfinite(ended).sum(axis=1)

        totals, kept = jax.lax.top_k(jnp.where(has_end_token, -jnp.inf, totals), n_beams)
        hoped_for = score(totals[:, 0], jnp.where(n_ended >= n_beams, at + 1, limit))
        is_done = beams.is_done | (at + 1 >= limit) | (hoped_for <= best_score)
        order = (rows[:, None] * n_beams + parents[rows[:, None], kept]).ravel()
        cache = jax.tree.map(lambda leaf: leaf[order] if len(leaf) == len(order) else leaf, cache)
        return _Beams(at + 1, tokens[rows[:, None], kept], totals, cache, best, best_score, n_ended, is_done)

    beams = _Beams(
        at=first,
        tokens=prompts.tokens[:, None].repeat(n_beams, axis=1),
        log_probabilities=jnp.full((n_prompts, n_beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
        cache=cache,
        best=prompts,
        best_score=jnp.full(n_prompts, -jnp.inf, jnp.float32),
        n_ended=jnp.zeros(n_prompts, jnp.int32),
        is_done=limit <= start,
    )
    return jax.lax.while_loop(lambda beams: ~beams.is_done.all(), grow, beams).best
