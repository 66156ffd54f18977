"""What passes between collectors and algorithms. An algorithm is a record of pure functions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.settings.documentation import documented
from traxel.trainer.schedules.scheduled import Clock, Scalar
from traxel.trainer.state import Learner

Metrics = dict[str, Scalar]
PerSample = Float[Array, " batch"]


class Rollout(NamedTuple):
    """Transitions, as [time, env, ...]. Each environment's column is in order of time.

    Attributes:
      observation (pytree): What the policy saw, as the environment gave it.
      action: What the policy sampled, before it was scaled and clipped to the space.
      reward: The reward, after `clip_rewards`.
      terminated: Whether the episode is over, so that nothing follows `next_observation`.
      truncated: Whether the episode was cut short, though more could have followed `next_observation`.
      next_observation (pytree): What the action led to: at an episode's end the final one, never the next start.
      carry (pytree): The policy's memory before the first step, for an on-policy learner. It has no time axis.
      collected_by (pytree): The weights and model state that acted, if they are older than the learner's, as in
        `async_mode`. They have no time axis.
      extras (dict): The step's value for each key of `log_info`, or NaN where it gave none.
      valid (array): `()` if every step is a real transition, as it is unless the algorithm `takes_reset_steps`.
        Otherwise it is false where a vector environment only reset itself. Such a step follows an episode's last, pays
        0, is marked as terminated, and must count for nothing.
    """

    observation: Tree
    action: Array
    reward: Float[Array, "time env"]
    terminated: Bool[Array, "time env"]
    truncated: Bool[Array, "time env"]
    next_observation: Tree
    carry: Tree = ()
    collected_by: Tree = ()
    extras: Tree = ()
    valid: Tree = ()


class EpisodeTotals(NamedTuple):
    """Sums over the episodes that ended during a rollout. `info` is their `tallies.totals`, if there are any."""

    n_episodes: Tree
    raw_return: Tree
    length: Tree
    info: Tree = ()


class Action(NamedTuple):
    """`sample` goes into the rollout; `in_space` goes to the environment, as a pytree for a Dict or Tuple space."""

    sample: Array
    in_space: Tree


class Actor(NamedTuple):
    """How a policy chooses, for a batch of environments.

    Attributes:
      act: `(weights, model_state, carry, observations, noise) -> (action, carry)`. Zero noise is greedy.
      draw_noise: `(key, batch_shape) -> noise` at temperature 1. One call covers a whole rollout.
      initial_carry: `n_envs -> carry`: the memory at an episode's start. Feed-forward nets have none.
      explore: `(key, clock) -> noise` for collecting, in place of `draw_noise`. The clock's step is [time, env], and
        counts the environment steps before each.
      refresh: `(weights, model_state, carry) -> carry`, whenever the weights have changed, for a carry that is a cache.
    """

    act: Callable[[Tree, Tree, Tree, Tree, Array], tuple[Action, Tree]]
    draw_noise: Callable[[PRNGKeyArray, tuple[int, ...]], Array]
    initial_carry: Callable[[int], Tree] = lambda n_envs: ()
    explore: Callable[[PRNGKeyArray, Clock], Array] | None = None
    refresh: Callable[[Tree, Tree, Tree], Tree] | None = None

    def collecting_noise(self, key: PRNGKeyArray, shape: tuple[int, int], clock: Clock) -> Array:
        """Returns the noise for [time, env] steps of training, from the clock's step on."""
        if self.explore is None:
            return self.draw_noise(key, shape)
        return self.explore(key, clock.after(jnp.arange(shape[0] * shape[1], dtype=jnp.float32).reshape(shape)))

    def forget(self, carry: Tree, mask: Bool[Array, " env"]) -> Tree:
        """Clears the memory of the environments that start a new episode."""
        return select_rows(mask, self.initial_carry(len(mask)), carry)


class Algorithm(NamedTuple):
    """An on-policy algorithm, as pure functions. It never calls an environment, so it runs with any of them.

    Attributes:
      init (Callable): `key -> learner`, which makes a new run's `Learner`.
      actor: The policy that collects and is evaluated, such as `network.actor()`.
      learn (Callable): `(learner, rollout, key, clock) -> (learner, metrics)`. The clock counts the environment steps
        before this rollout, and the metrics are scalars by tag.
      takes_reset_steps: Whether `learn` heeds `rollout.valid`. If so, no transition is dropped with a vector
        environment whose resets take a step.
    """

    init: Callable[[PRNGKeyArray], Learner]
    actor: Actor
    learn: Callable[[Learner, Rollout, PRNGKeyArray, Clock], tuple[Learner, Metrics]]
    takes_reset_steps: bool = False


@documented(Algorithm)
class ReplayAlgorithm(NamedTuple):
    """An off-policy algorithm, as pure functions. It sees only the replay buffer, so it runs online and offline.

    Attributes:
      observe (Callable): `(model_state, observations) -> model_state`, which gets all that enters the buffer. Give
        `network.observe`.
      learn (Callable): `(learner, replay, key, clock) -> (learner, replay, metrics)`. The clock counts the environment
        steps before the latest round, and the `Replay` is returned for its priorities and state. A round whose
        'train/n_optimizer_steps' is 0 counts for no mean.
    """

    init: Callable[[PRNGKeyArray], Learner]
    actor: Actor
    observe: Callable[[Tree, Tree], Tree]
    learn: Callable[[Learner, Tree, PRNGKeyArray, Clock], tuple[Learner, Tree, Metrics]]


def select_rows(mask: Bool[Array, " env"], if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(
        lambda yes, no: jnp.where(jnp.expand_dims(mask, range(1, yes.ndim)), yes, no), if_true, if_false
    )


def valid_mean(values: Array, valid: Tree) -> Float[Array, ""]:
    """Takes a rollout's `valid`, in the shape of `values`. The mean of no step is 0."""
    return values.mean() if isinstance(valid, tuple) else values.sum(where=valid) / jnp.maximum(valid.sum(), 1)


def valid_std(values: Array, valid: Tree) -> Float[Array, ""]:
    if isinstance(valid, tuple):
        return values.std()
    return jnp.sqrt(valid_mean((values - valid_mean(values, valid)) ** 2, valid))


def valid_rows(steps: Tree, valid: Tree) -> Tree:
    """Takes steps in a row, and repeats valid ones in place of the others, for code that cannot weigh them."""
    if isinstance(valid, tuple):
        return steps
    rows = jnp.flatnonzero(valid, size=len(valid))[jnp.arange(len(valid)) % jnp.maximum(valid.sum(), 1)]
    return jax.tree.map(lambda leaf: leaf[rows], steps)


def in_a_row(steps: Tree) -> Tree:
    """Merges the time and environment axes into one batch axis.

    Args:
      steps (pytree): Arrays of [time, env, ...], such as a rollout's.
    """
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), steps)
