"""Scores over a few seeds, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice"."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MIN_SEEDS = 5
"""With fewer, a bootstrap interval is far too narrow to tell two settings apart."""

_N_RESAMPLES = 50_000
_N_COSTLY_RESAMPLES = 2000  # Where each resample is a whole curve, or every pair of runs.
_MOST_NUMBERS_AT_ONCE = 1 << 22
_PERCENTILES = 2.5, 97.5


class Estimate(NamedTuple):
    """A value with its 95% percentile bootstrap interval."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Any) -> Estimate:
    """The mean of the middle half of the runs. `scores` is [runs] or [runs, steps]."""
    values = np.asarray(scores, float)
    n_runs, n_cut = len(values), len(values) // 4

    def of_middle(samples: Any) -> Any:
        return np.sort(samples, axis=1)[:, n_cut : n_runs - n_cut].mean(axis=1)

    rng, n_resamples = np.random.default_rng(0), _N_RESAMPLES if values.ndim == 1 else _N_COSTLY_RESAMPLES
    parts = np.array_split(range(n_resamples), n_resamples * values.size // _MOST_NUMBERS_AT_ONCE + 1)
    resampled = [of_middle(values[rng.integers(n_runs, size=(len(part), n_runs))]) for part in parts]
    return Estimate(of_middle(values[None])[0], *np.percentile(np.concatenate(resampled), _PERCENTILES, axis=0))


def probability_of_improvement(xs: Sequence[Sequence[float]], ys: Sequence[Sequence[float]]) -> Estimate:
    """The mean over tasks of P(x > y) + P(x = y) / 2. Each side holds the runs' scores on each task.

    The bootstrap is stratified: it redraws the runs of each task and side apart.
    """
    rng, means, resampled = np.random.default_rng(0), [], []
    for x, y in zip(xs, ys, strict=True):
        wins = np.greater.outer(x, y) + np.equal.outer(x, y) / 2
        of_x, of_y = (rng.multinomial(n, np.full(n, 1 / n), _N_COSTLY_RESAMPLES) for n in wins.shape)
        means.append(wins.mean())
        resampled.append((of_x @ wins * of_y).sum(axis=1) / wins.size)
    return Estimate(float(np.mean(means)), *np.percentile(np.mean(resampled, axis=0), _PERCENTILES).tolist())


def joined_curves(
    curves: Sequence[Sequence[tuple[int, float]]], last_steps: Sequence[int], most_points: int
) -> list[tuple[Any, ...]]:
    """Gives the interquartile mean and its interval at each step, over the runs that have got there.

    A run keeps its last value up to its last step. Or else the end would show only the runs whose episodes are short.
    """
    steps = np.unique([step for points in curves for step, _ in points])
    if len(steps) > most_points:
        steps = steps[np.linspace(0, len(steps) - 1, most_points).astype(int)]
    values = np.array([np.interp(steps, x, y, left=np.nan) for x, y in map(np.transpose, curves)])
    values[np.less.outer(last_steps, steps)] = np.nan
    rows: list[tuple[Any, ...]] = []
    for has_value in np.unique(np.isfinite(values).T, axis=0):
        columns = (has_value == np.isfinite(values).T).all(axis=1)
        if has_value.any():
            estimate = interquartile_mean(values[has_value][:, columns])
            rows += zip(steps[columns].tolist(), *(part.tolist() for part in estimate), strict=True)
    return sorted(rows)


def as_record(estimate: Estimate, name: str = "iqm") -> dict[str, float]:
    return dict(zip((name, "low", "high"), map(float, estimate), strict=True))
