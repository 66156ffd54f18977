"""Learning curves as a picture or a table."""

import csv
import fnmatch
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from traxel.errors import UsageError, import_extra, suggest
from traxel.output_files import check_replaceable, check_suffix, replacing
from traxel.results.curves import Points, RunCurves, load_run
from traxel.results.groups import has_begun, joined_curves, read_group
from traxel.secrets import redact_text
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.text import printable
from traxel.trainer.tracking.curves import Curve

Curves = dict[tuple[str, str], dict[str, Points]]
"""For each (mode, tag), the points of each run that has it."""

Line = list[tuple[Any, ...]]
"""Steps and values; for several runs also the ends of the interval."""
Lines = dict[tuple[str, str], dict[str, Line]]

MAX_PANELS = 36
_LEARNING_CURVES = ("rl/avg_return", "eval/raw_reward_mean/*", "imagined/rl/avg_return", "metrics/*")
_DIAGNOSTICS = ("timing/*", "training/steps per second", "layers/*")
_N_COLOURS = 10
_DASHES = ("-", "--", ":", "-.")


def plot_runs(
    runs: PathLike | Sequence[PathLike],
    to: PathLike,
    tags: str | Sequence[str] = (),
    smoothing: float = 0.0,
    *,
    overwrite: bool = False,
) -> None:
    """Plots learning curves, with a panel for each tag and a line for each run; or writes the same points as CSV.

    Args:
      runs: The runs' folders. That of a group gives its interquartile mean, with a bootstrap interval.
      to: The file to write: a .png, .svg, .pdf or .csv.
      tags: The curves, such as "metrics/loss", "eval/metrics/loss" for one folder's, or "train/*". By default they are
        the returns, losses and evaluation metrics; for a trainer of your own, all but timings and layers.
      smoothing: The weight of the past in a moving average, from 0 to 1, as in TensorBoard.
      overwrite: Whether to replace an earlier file of that name.
    """
    path, weight = checks.local_path("to", to), checks.number(0, 0.9999)("smoothing", smoothing)
    suffix = check_suffix("to", path, (".png", ".svg", ".pdf", ".csv"))
    check_replaceable(path, overwrite=overwrite)
    lines = {run: _folders_by_line(run) for run in checks.tuple_of(checks.path_or_url)("runs", runs)}
    folders = {label: members for of_run in lines.values() for label, members in of_run.items()}
    loaded = {str(run): load_run(run) for members in folders.values() for run in members}
    curves: Lines = {}
    for name, by_run in _select(loaded, checks.tuple_of(checks.text)("tags", tags)).items():
        found = {
            label: [_smooth(by_run[str(run)], weight) for run in members if str(run) in by_run]
            for label, members in folders.items()
        }
        curves[name] = {label: joined_curves(each) for label, each in found.items() if each}
    for run, of_run in lines.items():
        if not any(label in drawn for drawn in curves.values() for label in of_run):
            raise UsageError(f"{run} has none of these curves. Leave it out, or add a tag that it has.")
    phases = {phase for run in loaded.values() for phase in run.phases}
    with replacing(path, overwrite=overwrite) as scratch:
        _write_csv(curves, scratch) if suffix == ".csv" else _draw(curves, list(folders), phases, scratch)


def _folders_by_line(run: Path) -> dict[str, list[Path]]:
    """A group has a line for each point of its grid. Runs that have not begun are left out."""
    label = redact_text(str(run))
    if (group := read_group(run)) is None:
        return {label: [run]}
    return {
        f"{label} {point}" if point else label: [run / name for name in members if has_begun(run, name)]
        for point, members in group.members.items()
    }


def _select(runs: dict[str, RunCurves], tags: Sequence[str]) -> Curves:
    known = sorted({name for run in runs.values() for name in _names_in(run)})
    chosen: list[Curve] = []
    for pattern in tags or _LEARNING_CURVES:
        matches = [name for name in known if _matches(name, [pattern])]
        if tags and not matches:
            hint = suggest(pattern, [tag for _, tag in known]) or " `traxel inspect` lists the tags."
            raise UsageError(f"No run has a curve {pattern!r}.{hint}")
        chosen += matches
    if not tags:
        # A trainer of the user's own names its curves as it likes.
        own = {name for run in runs.values() if run.is_custom for name in _names_in(run)}
        chosen += sorted(name for name in own if not _matches(name, _DIAGNOSTICS))
    if not chosen:
        raise UsageError("There is no learning curve to plot yet. Let a run finish an epoch, or name other tags.")
    return {
        name: {label: points for label, run in runs.items() if (points := run.history.get(*name))}
        for name in dict.fromkeys(chosen)
    }


def _names_in(run: RunCurves) -> list[Curve]:
    return [(mode, tag) for mode in run.history.modes for tag in run.history.metrics_for_mode(mode)]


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


def _write_csv(curves: Lines, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        table = csv.writer(file)
        width = max(len(row) for lines in curves.values() for line in lines.values() for row in line)
        table.writerow(["run", "mode", "tag", *["step", "value", "low", "high"][:width]])
        for (mode, tag), lines in curves.items():
            for run, points in lines.items():
                table.writerows([*map(_as_text_cell, (run, mode, tag)), *(*row, "", "")[:width]] for row in points)


def _as_text_cell(text: str) -> str:
    """A spreadsheet would take these for the start of a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _draw(curves: Lines, runs: list[str], phases: Collection[str], path: Path) -> None:
    if len(curves) > MAX_PANELS:
        raise UsageError(f"{len(curves)} curves match, and a picture holds {MAX_PANELS}. Name fewer, or write a CSV.")
    matplotlib = import_extra("matplotlib", "plot", "Drawing a picture")
    from matplotlib.figure import Figure

    n_columns = min(len(curves), 2 if len(curves) <= 4 else 3)
    n_rows = math.ceil(len(curves) / n_columns)
    # Names are the user's own text, whatever dollar signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(5.5 * n_columns, 3.5 * n_rows + 0.25 * len(runs)), dpi=120, layout="constrained")
        lines_by_run: dict[str, Any] = {}
        for index, ((mode, tag), lines) in enumerate(curves.items()):
            axes = figure.add_subplot(n_rows, n_columns, index + 1)
            title = tag if tag.startswith(f"{mode}/") else f"{tag} ({mode})"
            axes.set(title=printable(title), xlabel=printable(f"{mode} step") if mode in phases else "step")
            axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
            axes.grid(alpha=0.3)
            for run, points in lines.items():
                n_rounds, colour = divmod(runs.index(run), _N_COLOURS)
                style: dict[str, Any] = {"color": f"C{colour}", "linestyle": _DASHES[n_rounds % len(_DASHES)]}
                steps, values, *interval = zip(*points, strict=True)
                (lines_by_run[run],) = axes.plot(steps, values, marker="." if len(points) < 30 else "", **style)
                if interval:
                    axes.fill_between(steps, interval[0], interval[1], color=style["color"], alpha=0.2, linewidth=0)
        legend = figure.legend(
            lines_by_run.values(), [""] * len(lines_by_run), loc="outside lower center", frameon=False
        )
        for text, run in zip(legend.get_texts(), lines_by_run, strict=True):
            text.set_text(printable(run))  # As a label, a name that starts with an underscore would be dropped.
        figure.savefig(path, format=path.suffix[1:].lower())
