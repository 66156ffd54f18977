"""What an epoch tells the host: made on the device, and read an epoch later so that nothing waits."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from traxel.errors import non_finite_error
from traxel.models.model import Tree
from traxel.rl.tracking.metrics import AVG_LENGTH, AVG_RETURN, N_OPTIMIZER_STEPS, N_TRAJECTORIES
from traxel.rl.types import EpisodeTotals, Metrics, Rollout
from traxel.trainer.tracking.curves import Curve
from traxel.trainer.tracking.metrics import DeclaredMetrics, Metric


class Report(NamedTuple):
    """Of one or more rounds. A report of collecting alone has no metrics, and one of learning alone has no more.

    Attributes:
      metrics: By tag, with an entry for each round.
      collection: A row for each round: the `EpisodeTotals`, then for each of `_SOURCES` the first step that is not
        finite, or -1.
      played: The rollout, if the run keeps a record of its play.
      has_learned: For each round, whether it made an update; None if all did.
    """

    metrics: Metrics
    collection: Tree = None
    played: Rollout | None = None
    has_learned: Tree = None


_SOURCES = ("observation", "reward")


def of_learning(metrics: Metrics) -> Report:
    return Report({tag: jnp.asarray(value)[None] for tag, value in metrics.items()})


def of_replay_learning(metrics: Metrics) -> Report:
    """A round may make no update, while the replay buffer is too small."""
    report = of_learning(metrics)
    n_updates = report.metrics.get(N_OPTIMIZER_STEPS.tag)
    return report._replace(has_learned=None if n_updates is None else n_updates > 0)


def of_collecting(rollout: Rollout, totals: EpisodeTotals, should_keep: bool) -> Report:
    sources = (rollout.observation, rollout.next_observation), rollout.reward
    faults = [_first_non_finite(tree, rollout.reward.size) for tree in sources]
    collection = jnp.hstack([jnp.asarray(numbers, jnp.float32) for numbers in jax.tree.leaves((totals, faults))])
    return Report({}, collection[None], rollout._replace(carry=(), collected_by=(), extras=()) if should_keep else None)


def join(reports: Sequence[Report]) -> Report:
    """Fetches the reports of an epoch."""
    fields = ([part for part in parts if part is not None and len(part)] for parts in zip(*reports, strict=True))
    metrics, *rest = (jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts else None for parts in fields)
    return Report(metrics or {}, *rest)


def check(report: Report, declared: DeclaredMetrics, start_step: int, end_step: int, n_envs: int) -> None:
    """Blames the earliest fault from the environment, since the loss follows from it."""
    if report.collection is not None:
        round_size, firsts = (end_step - start_step) // len(report.collection), report.collection[:, -len(_SOURCES) :]
        faults = [(i * round_size + int(firsts[i, j]), _SOURCES[j]) for i, j in np.argwhere(firsts >= 0).tolist()]
        if faults:
            index, source = min(faults)
            what = f"the {source} from environment {index % n_envs}"
            raise non_finite_error(what, start_step + index + 1, "Fix the environment, or wrap it to bound the value.")
    for tag, values in report.metrics.items():
        declared[tag].check(np.asarray(values), end_step, "Try a lower learning rate, or smaller rewards.")


def curves(report: Report, declared: DeclaredMetrics) -> set[Curve]:
    """Returns those that `scalars` may give for an epoch with this report, without waiting for the device."""
    return {declared[tag].curve for tag in report.metrics} | {N_TRAJECTORIES.curve, AVG_RETURN.curve, AVG_LENGTH.curve}


def scalars(report: Report, declared: DeclaredMetrics) -> dict[str, dict[str, float]]:
    """Returns the epoch's points by folder and tag. A mean is over the rounds that learned, if any did."""
    points: list[tuple[Metric, float]] = []
    for tag, each_round in report.metrics.items():
        metric, values = declared[tag], np.asarray(each_round)
        if metric.reduction == "mean" and report.has_learned is not None:
            values = values[report.has_learned]
        if len(values):
            points.append((metric, metric.reduce(values)))
    if report.collection is not None:
        n_episodes, raw_return, length = report.collection[:, :3].sum(axis=0, dtype=np.float64).tolist()
        points.append((N_TRAJECTORIES, n_episodes))
        if n_episodes:
            points += [(AVG_RETURN, raw_return / n_episodes), (AVG_LENGTH, length / n_episodes)]
    folders: dict[str, dict[str, float]] = {"train": {}}
    for metric, value in points:
        folders.setdefault(metric.mode, {})[metric.tag] = value
    return folders


def info_totals(report: Report) -> tuple[Tree, float]:
    """Returns the epoch's `tallies.totals`, and the number of episodes that ended."""
    sums = report.collection.sum(axis=0, dtype=np.float64)
    return sums[3 : -len(_SOURCES)], float(sums[0])


def _first_non_finite(tree: Tree, n_steps: int) -> Array:
    is_bad = jnp.zeros(n_steps, bool)
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            is_bad |= ~jnp.isfinite(leaf).reshape(n_steps, -1).all(axis=1)
    return jnp.where(is_bad.any(), is_bad.argmax(), -1)
