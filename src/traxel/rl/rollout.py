"""What collectors hand to algorithms."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from traxel.models.contract import Tree


class Rollout(NamedTuple):
    """Real transitions only, as [time, env, ...]. Each environment's column is in order of time.

    Attributes:
      observation: What the policy saw, as the environment gave it.
      action: What the policy sampled, before it was scaled and clipped to the space.
      reward: After `clip_rewards`.
      terminated: The episode is over, and nothing follows `next_observation`.
      truncated: The episode was cut, though more could have followed `next_observation`.
      next_observation: What the action led to: at an episode's end the final one, never the next start.
      carry: The policy's memory before the first step, for an on-policy learner. It has no time axis.
      collected_by: The weights and model state that acted, if they are older than the learner's. Nor have they.
    """

    observation: Tree
    action: Array
    reward: Float[Array, "time env"]
    terminated: Bool[Array, "time env"]
    truncated: Bool[Array, "time env"]
    next_observation: Tree
    carry: Tree = ()
    collected_by: Tree = ()


class EpisodeTotals(NamedTuple):
    """Sums over the episodes that ended during a rollout."""

    n_episodes: Tree
    raw_return: Tree
    length: Tree


def in_a_row(steps: Tree) -> Tree:
    """Merges the time and environment axes."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), steps)
