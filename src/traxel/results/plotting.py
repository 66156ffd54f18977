"""Learning curves as a picture or a table."""

import csv
import fnmatch
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from traxel.errors import UsageError, import_extra, suggest
from traxel.output_files import check_suffix, replacing
from traxel.results.curves import Points, load_history
from traxel.settings import checks
from traxel.trainer.history import History
from traxel.trainer.trainer import PathLike

logger = logging.getLogger(__name__)

Curves = dict[tuple[str, str], dict[str, Points]]
"""For each (mode, tag), the points of each run that has it."""

MAX_PANELS = 36
_LEARNING_CURVES = ("rl/avg_return", "eval/raw_reward_mean/*", "metrics/*")
_N_COLOURS = 10
_DASHES = ("-", "--", ":", "-.")


def plot_runs(
    runs: PathLike | Sequence[PathLike], to: PathLike, tags: str | Sequence[str] = (), smoothing: float = 0.0
) -> None:
    """Draws a panel for each tag, with a line for each run; or writes the same points as CSV.

    Args:
      runs: The runs' folders.
      to: A .png, .svg, .pdf or .csv file.
      tags: Such as "metrics/loss", "eval/metrics/loss" for one folder's, or "train/*". By default the returns,
        losses and evaluation metrics.
      smoothing: From 0 to 1: the weight of the past in a moving average, as in TensorBoard.
    """
    path, weight = checks.local_path("to", to), checks.number(0, 0.9999)("smoothing", smoothing)
    suffix = check_suffix("to", path, (".png", ".svg", ".pdf", ".csv"))
    histories = {str(run): load_history(run) for run in checks.tuple_of(checks.local_path)("runs", runs)}
    curves = _select(histories, [tags] if isinstance(tags, str) else tags)
    curves = {name: {run: _smooth(points, weight) for run, points in lines.items()} for name, lines in curves.items()}
    with replacing(path) as scratch:
        _write_csv(curves, scratch) if suffix == ".csv" else _draw(curves, list(histories), scratch)


def _select(histories: dict[str, History], tags: Sequence[str]) -> Curves:
    known = sorted({(mode, tag) for h in histories.values() for mode in h.modes for tag in h.metrics_for_mode(mode)})
    curves: Curves = {}
    for pattern in tags or _LEARNING_CURVES:
        matches = [(mode, tag) for mode, tag in known if _matches(tag, pattern) or _matches(f"{mode}/{tag}", pattern)]
        if tags and not matches:
            hint = suggest(pattern, [tag for _, tag in known]) or " `traxel inspect` lists the tags."
            raise UsageError(f"No run has a curve {pattern!r}.{hint}")
        for name in matches:
            curves[name] = {run: points for run, history in histories.items() if (points := history.get(*name))}
    if not curves:
        raise UsageError("There is no learning curve to plot yet. Let a run finish an epoch, or name other tags.")
    for run in histories:
        if not any(run in lines for lines in curves.values()):
            logger.warning("%s has none of these curves.", run)
    return curves


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _smooth(points: Points, weight: float) -> Points:
    """A mean with weights that fall by `weight` for each point back, so the start has no pull towards 0."""
    smoothed, total, n = [], 0.0, 0.0
    for step, value in points:
        if math.isfinite(value):
            total, n = weight * total + value, weight * n + 1
        smoothed.append((step, total / n if math.isfinite(value) else value))
    return smoothed


def _write_csv(curves: Curves, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        table = csv.writer(file)
        table.writerow(["run", "mode", "tag", "step", "value"])
        for (mode, tag), lines in curves.items():
            for run, points in lines.items():
                table.writerows([*map(_as_text_cell, (run, mode, tag)), step, value] for step, value in points)


def _as_text_cell(text: str) -> str:
    """A spreadsheet would take these for the start of a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _draw(curves: Curves, runs: list[str], path: Path) -> None:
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
            axes.set(title=tag if tag.startswith(f"{mode}/") else f"{tag} ({mode})", xlabel="step")
            axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
            axes.grid(alpha=0.3)
            for run, points in lines.items():
                n_rounds, colour = divmod(runs.index(run), _N_COLOURS)
                style: dict[str, Any] = {"color": f"C{colour}", "linestyle": _DASHES[n_rounds % len(_DASHES)]}
                (lines_by_run[run],) = axes.plot(
                    *zip(*points, strict=True), marker="." if len(points) < 30 else "", **style
                )
        legend = figure.legend(
            lines_by_run.values(), [""] * len(lines_by_run), loc="outside lower center", frameon=False
        )
        for text, run in zip(legend.get_texts(), lines_by_run, strict=True):
            text.set_text(run)  # As a label, a name that starts with an underscore would be dropped.
        figure.savefig(path, format=path.suffix[1:].lower())
