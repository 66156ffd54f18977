"""What the algorithms have in common."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl.quick_random import neighbouring_key
from traxel.rl.replay.replay import Batch, Replay
from traxel.rl.tracking.metrics import N_OPTIMIZER_STEPS
from traxel.rl.types import Metrics, PerSample
from traxel.trainer.schedules.scheduled import Clock, Scalar


def repeat(
    update: Callable[[Tree, PRNGKeyArray], tuple[Tree, Metrics]], state: Tree, key: PRNGKeyArray, n: int | Array
) -> tuple[Tree, Metrics]:
    """Makes n updates, each with a key of its own. The metrics are their means, or zeros if there were none."""

    def advance(index: Array, carried: tuple[Tree, Metrics]) -> tuple[Tree, Metrics]:
        state, metrics = update(carried[0], neighbouring_key(key, 0, index + 1))
        return state, optax.tree.add(carried[1], metrics)

    zeros = optax.tree.zeros_like(jax.eval_shape(update, state, key)[1])
    state, totals = jax.lax.fori_loop(0, n, advance, (state, zeros))
    return state, {tag: total / jnp.maximum(n, 1) for tag, total in totals.items()}


def learn_from_batches(
    update: Callable[[Tree, Batch, PRNGKeyArray], tuple[Tree, PerSample | None, Metrics]],
    learner: Tree,
    replay: Replay,
    key: PRNGKeyArray,
    clock: Clock,
    n_updates: int | Array = 1,
) -> tuple[Tree, Replay, Metrics]:
    """The usual `learn` of a `ReplayAlgorithm`: once the replay buffer is ready, some updates on a batch each.

    Args:
      update (Callable): `(learner, batch, key) -> (learner, errors, metrics)`. The errors are each transition's, for
        prioritized replay, or None.
      learner (Learner): The learner that `learn` was given.
      replay: The replay buffer that `learn` was given.
      key (random key): The random key that `learn` was given.
      clock: The clock that `learn` was given.
      n_updates: How many updates to make.
    """

    def draw_and_update(state: tuple[Tree, Replay], key: PRNGKeyArray) -> tuple[tuple[Tree, Replay], Metrics]:
        learner, replay = state
        batch = replay.sample(key, replay.spec.batch_size, clock)
        learner, errors, metrics = update(learner, batch, jax.random.fold_in(key, 1))
        if errors is None:
            return (learner, replay), metrics
        if jnp.shape(errors) != batch.reward.shape:
            raise UsageError(f"An update must give one error for each transition, but gives shape {jnp.shape(errors)}.")
        if not isinstance(changed := replay.with_errors(batch, errors), Replay):
            raise UsageError(f"{type(replay).__name__}.with_errors must return the replay.")
        return (learner, changed), metrics

    n = n_updates * replay.is_ready
    (learner, replay), metrics = repeat(draw_and_update, (learner, replay), key, n)
    return learner, replay, metrics | {N_OPTIMIZER_STEPS.tag: jnp.int32(n)}


def mean_where(values: PerSample, mask: Array) -> Scalar:
    """0 if the mask is all false."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)
