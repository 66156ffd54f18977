"""What one epoch tells the host: made on the device, and read an epoch later so that nothing waits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from traxel.errors import non_finite_error
from traxel.models.contract import Tree
from traxel.rl.rollout import EpisodeTotals, Rollout


class EpochReport(NamedTuple):
    """`first_non_finite` holds, for each source, an index into the flattened rollout, or -1."""

    metrics: dict[str, Array]
    episodes: EpisodeTotals
    first_non_finite: dict[str, Array]


def make_report(rollout: Rollout, episodes: EpisodeTotals, metrics: dict[str, Array]) -> EpochReport:
    sources = {"observation": (rollout.observation, rollout.next_observation), "reward": rollout.reward}
    n_steps = rollout.reward.size
    return EpochReport(metrics, episodes, {name: _first_non_finite(tree, n_steps) for name, tree in sources.items()})


def check_report(report: EpochReport, start_step: int, end_step: int, n_envs: int) -> None:
    """Blames the earliest fault from the environment, since the loss follows from it."""
    faults = [(int(index), source) for source, index in report.first_non_finite.items() if index >= 0]
    if faults:
        index, source = min(faults)
        what = f"the {source} from environment {index % n_envs}"
        raise non_finite_error(what, start_step + index + 1, "Mend the environment, or wrap it to bound the value.")
    for tag, value in report.metrics.items():
        if "loss" in tag and not abs(value) < float("inf"):
            raise non_finite_error(f"the loss {tag}", end_step, "Try a lower learning rate, or normalize_rewards.")


def episode_metrics(totals: EpisodeTotals) -> dict[str, float]:
    n_episodes = float(totals.n_episodes)
    if not n_episodes:
        return {"rl/n_trajectories": 0.0}
    return {
        "rl/n_trajectories": n_episodes,
        "rl/avg_return": float(totals.raw_return) / n_episodes,
        "rl/avg_length": float(totals.length) / n_episodes,
    }


def _first_non_finite(tree: Tree, n_steps: int) -> Array:
    is_bad = jnp.zeros(n_steps, bool)
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            is_bad |= ~jnp.isfinite(leaf).reshape(n_steps, -1).all(axis=1)
    return jnp.where(is_bad.any(), is_bad.argmax(), -1)
