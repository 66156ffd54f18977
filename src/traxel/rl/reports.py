"""What an epoch tells the host: made on the device, and read an epoch later so that nothing waits."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from traxel.errors import non_finite_error
from traxel.models.model import Tree
from traxel.rl.types import EpisodeTotals, Metrics, Rollout


class Report(NamedTuple):
    """Of one or more rounds. A report of collecting alone has no metrics, and one of learning alone has no more.

    Attributes:
      metrics: By tag, with an entry for each round.
      collection: [round, 5]: the `EpisodeTotals`, then for each of `_SOURCES` the first step that is not finite, or -1.
      played: The rollout, if the run keeps a record of its play.
    """

    metrics: Metrics
    collection: Tree = None
    played: Rollout | None = None


_SOURCES = ("observation", "reward")


def of_learning(metrics: Metrics) -> Report:
    return Report({tag: jnp.asarray(value)[None] for tag, value in metrics.items()})


def of_collecting(rollout: Rollout, totals: EpisodeTotals, should_keep: bool) -> Report:
    sources = (rollout.observation, rollout.next_observation), rollout.reward
    faults = [_first_non_finite(tree, rollout.reward.size) for tree in sources]
    collection = jnp.stack([jnp.asarray(number, jnp.float32) for number in (*totals, *faults)])
    return Report({}, collection[None], rollout._replace(carry=(), collected_by=()) if should_keep else None)


def join(reports: Sequence[Report]) -> Report:
    """Fetches the reports of an epoch."""
    fields = ([part for part in parts if part is not None and len(part)] for parts in zip(*reports, strict=True))
    metrics, *rest = (jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts else None for parts in fields)
    return Report(metrics or {}, *rest)


def check(report: Report, start_step: int, end_step: int, n_envs: int) -> None:
    """Blames the earliest fault from the environment, since the loss follows from it."""
    if report.collection is not None:
        round_size, firsts = (end_step - start_step) // len(report.collection), report.collection[:, -len(_SOURCES) :]
        faults = [(i * round_size + int(firsts[i, j]), _SOURCES[j]) for i, j in np.argwhere(firsts >= 0).tolist()]
        if faults:
            index, source = min(faults)
            what = f"the {source} from environment {index % n_envs}"
            raise non_finite_error(what, start_step + index + 1, "Fix the environment, or wrap it to bound the value.")
    for tag, values in report.metrics.items():
        if "loss" in tag and not np.isfinite(values).all():
            raise non_finite_error(f"the loss {tag}", end_step, "Try a lower learning rate, or smaller rewards.")


def scalars(report: Report) -> dict[str, dict[str, float]]:
    """Returns the epoch's metrics by folder and tag.

    A tag under `training/` gives the last round's value. The others are means over the rounds that learned.
    """
    metrics = dict(report.metrics)
    has_learned = metrics.pop("has_learned", slice(None))
    folders: dict[str, dict[str, float]] = {"train": {}}
    for tag, values in metrics.items():
        if tag == "train/n_optimizer_steps":
            folders["train"][tag] = float(values.sum())
        elif tag.startswith("training/"):
            folders["train"][tag] = float(values[-1])
        elif len(values[has_learned]):
            folder = folders.setdefault(
                next((name for name in ("opt", "simple") if tag.startswith(f"{name}/")), "train"), {}
            )
            folder[tag.removeprefix("opt/")] = float(values[has_learned].mean(dtype=np.float64))
    if report.collection is not None:
        n_episodes, raw_return, length = report.collection[:, :3].sum(axis=0, dtype=np.float64).tolist()
        means = {"rl/avg_return": raw_return / n_episodes, "rl/avg_length": length / n_episodes} if n_episodes else {}
        folders["rl"] = {"rl/n_trajectories": n_episodes, **means}
    return folders


def _first_non_finite(tree: Tree, n_steps: int) -> Array:
    is_bad = jnp.zeros(n_steps, bool)
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            is_bad |= ~jnp.isfinite(leaf).reshape(n_steps, -1).all(axis=1)
    return jnp.where(is_bad.any(), is_bad.argmax(), -1)
