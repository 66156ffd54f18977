"""Learning curves as a picture or a table."""

import fnmatch
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from traxel.errors import UsageError, suggest
from traxel.output_files import check_replaceable, check_suffix, replacing
from traxel.results import figures
from traxel.results.curves import Points, RunCurves
from traxel.results.figures import Panel
from traxel.results.selection import Labelled, environments_of, load_labelled
from traxel.results.statistics import joined_curves
from traxel.results.tables import as_csv
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.trainer.tracking.curves import Curve, label_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEARNING_CURVES = ("rl/avg_return", "eval/raw_reward_mean/*", "imagined/rl/avg_return", "metrics/*")
_DIAGNOSTICS = ("timing/*", "training/steps per second", "layers/*")
_STEPS = {"policy": "environment steps", "model": "updates"}
_MOST_POINTS = 1000


def plot_runs(
    runs: PathLike | Sequence[PathLike],
    to: PathLike | None = None,
    tags: str | Sequence[str] = (),
    smoothing: float = 0.0,
    *,
    labels: str | Sequence[str] = (),
    x_axis: str = "step",
    overwrite: bool = False,
) -> "Figure | None":
    """Plots learning curves, with a panel for each tag and environment, and returns the figure; or writes them as CSV.

    Args:
      runs: The folders of runs, groups or studies. Several seeds give their interquartile mean, with a bootstrap
        interval.
      to: The file to write: a .png, .svg, .pdf or .csv. None only returns the Matplotlib figure.
      tags: The curves, such as "metrics/loss", "eval/metrics/loss" for one folder's, or "train/*". By default they are
        the returns, losses and evaluation metrics; for a trainer of your own, all but timings and layers.
      smoothing: The weight of the past in a moving average, from 0 to 1, as in TensorBoard.
      labels: A name for each folder, in place of its path. Folders with the same label are drawn as one line.
      x_axis: "step", or "time" for the time spent training, without compiling or evaluating.
      overwrite: Whether to replace an earlier file of that name.
    """
    path, weight = checks.optional(checks.local_path)("to", to), checks.number(0, 0.9999)("smoothing", smoothing)
    by_time = checks.one_of(("step", "time"))("x_axis", x_axis) == "time"
    suffix = path and check_suffix("to", path, (".png", ".svg", ".pdf", ".csv"))
    if path:
        check_replaceable(path, overwrite=overwrite)
    labelled = load_labelled(runs, labels)
    curves = _select(labelled, checks.tuple_of(checks.text)("tags", tags))
    for name, run in _runs_in(labelled) if by_time else ():
        if not run.is_timed:
            raise UsageError(f"{name} has no timings, which lie in its event files. Leave it out, or plot by step.")
    if path and suffix == ".csv":
        with replacing(path, overwrite=overwrite) as scratch:
            scratch.write_bytes(as_csv(_rows(labelled, curves, weight, by_time)))
        return None
    figure = figures.draw_curves(list(_panels(labelled, curves, weight, by_time)), list(labelled), weight)
    if path:
        with replacing(path, overwrite=overwrite) as scratch:
            scratch.write_bytes(figures.as_bytes(figure, path.suffix[1:].lower()))
    return figure


def _runs_in(labelled: Labelled) -> list[tuple[str, RunCurves]]:
    return [item for runs in labelled.values() for item in runs.items()]


def _select(labelled: Labelled, tags: Sequence[str]) -> list[Curve]:
    runs = [run for _, run in _runs_in(labelled)]
    known = sorted({name for run in runs for name in run.curves})
    chosen: list[Curve] = []
    for pattern in tags or _LEARNING_CURVES:
        matches = [name for name in known if _matches(name, [pattern])]
        if tags and not matches:
            hint = suggest(pattern, [tag for _, tag in known]) or " `traxel inspect` lists the tags."
            raise UsageError(f"No run has a curve {pattern!r}.{hint}")
        chosen += matches
    if not tags:
        # A trainer of the user's own names its curves as it likes.
        own = {name for run in runs if run.kind == "custom" for name in run.curves}
        chosen += sorted(name for name in own if not _matches(name, _DIAGNOSTICS))
    if not chosen:
        raise UsageError("There is no learning curve to plot yet. Let a run finish an epoch, or name other tags.")
    for label, of_label in labelled.items():
        if not any(set(chosen) & set(run.curves) for run in of_label.values()):
            raise UsageError(f"{label} has none of these curves. Leave it out, or add a tag that it has.")
    return list(dict.fromkeys(chosen))


def _matches(curve: Curve, patterns: Sequence[str]) -> bool:
    names = curve[1], "/".join(curve)
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _smooth(points: Points, weight: float) -> Points:
    """A mean with weights that fall by `weight` for each point back, so the start has no pull towards 0."""
    smoothed, total, n = [], 0.0, 0.0
    for step, value in points:
        if math.isfinite(value):
            total, n = weight * total + value, weight * n + 1
        smoothed.append((step, total / n if math.isfinite(value) else value))
    return smoothed


def _rows(labelled: Labelled, curves: Sequence[Curve], weight: float, by_time: bool) -> Iterator[list[Any]]:
    """A column after the first five is there only if it has something to say."""
    is_shown = {
        "seconds": by_time,
        **dict.fromkeys(("label", "seed"), any(list(runs) != [label] for label, runs in labelled.items())),
        "environment": len(environments_of(labelled)) > 1,
    }
    further = [column for column in is_shown if is_shown[column]]
    yield ["run", "mode", "tag", "step", "value", *further]
    for mode, tag in curves:
        for label, runs in labelled.items():
            for name, run in runs.items():
                points = _smooth(run.history.get(mode, tag), weight)
                cells = {"label": label, "seed": run.settings.get("random_seed"), "environment": run.environment}
                times = run.seconds_at([step for step, _ in points]) if by_time and mode not in run.phases else None
                for at, point in enumerate(points):
                    cells["seconds"] = times and times[at]
                    yield [name, mode, tag, *point, *(cells[column] for column in further)]


def _panels(labelled: Labelled, curves: Sequence[Curve], weight: float, by_time: bool) -> Iterator[Panel]:
    for mode, tag in curves:
        for environment in environments_of(labelled):
            found = {
                label: [
                    run for run in runs.values() if run.environment == environment and run.history.latest(mode, tag)
                ]
                for label, runs in labelled.items()
            }
            if not (every := [run for runs in found.values() for run in runs]):
                continue
            is_phase, kinds = any(mode in run.phases for run in every), {run.kind for run in every}
            is_time = by_time and not is_phase  # A phase has a counter of its own, and no timings by it.
            steps = _STEPS.get(kinds.pop(), "steps") if len(kinds) == 1 else "steps"
            lines = {label: _line(runs, (mode, tag), weight, is_time) for label, runs in found.items() if runs}
            name = label_of((mode, tag))
            yield Panel(environment, None if is_time else f"{mode} steps" if is_phase else steps, name, lines)


def _line(runs: Sequence[RunCurves], curve: Curve, weight: float, is_time: bool) -> figures.Line:
    """Seeds are joined by their steps, and a step's time is its mean over them."""
    seeds = [_smooth(run.history.get(*curve), weight) for run in runs]
    rows = (
        seeds[0] if len(seeds) == 1 else joined_curves(seeds, [run.last_step(curve[0]) for run in runs], _MOST_POINTS)
    )
    steps, values, *band = zip(*rows, strict=True) if rows else ((), ())
    x = np.nanmean([run.seconds_at(steps) for run in runs], axis=0) if is_time else np.array(steps)
    return figures.Line(x, values, band, len(runs))
