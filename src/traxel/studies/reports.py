"""A study's table of trials, and its picture of what mattered."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traxel.results import figures
from traxel.results.tables import as_csv
from traxel.studies.records import COMPLETE, FAILED, PRUNED, Study, Trial, ranked, write_file
from traxel.studies.space import Dimension, Space, point_of
from traxel.trainer.tracking.curves import label_of

TABLE, PICTURE = "trials.csv", "importance.png"

_PANEL_INCHES = 4.2, 3.2
_N_COLUMNS = 3
_MARKS: dict[str, dict[str, Any]] = {
    COMPLETE: {"label": "complete", "color": "C0"},
    PRUNED: {"label": "pruned, with its last score", "edgecolors": "C7", "facecolors": "none"},
}


def as_plain(value: Any) -> Any:
    """A gin reference becomes its text."""
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    return value if value is None or isinstance(value, int | float | str) else repr(value)


def write_table(folder: Path, study: Study, space: Space, trials: list[Trial]) -> None:
    """The best comes first."""
    scored = ranked(trials, study.is_high)
    rows: list[list[Any]] = [["trial", "state", "score", "step", *(dimension.name for dimension in space), "error"]]
    for trial in [*scored, *(trial for trial in trials if trial not in scored)]:
        score = (trial.scores[-1], trial.step) if trial.scores else (None, None)
        values = [choice.value for choice in point_of(space, trial.params)]
        cells = [value if type(value) in (int, float, str) else repr(value) for value in values]
        rows.append([trial.number, trial.state, *score, *cells, trial.error])
    write_file(folder, TABLE, as_csv(rows))


def write_picture(folder: Path, study: Study, space: Space, trials: list[Trial], shares: Mapping[str, float]) -> None:
    """The importances, if there are enough trials for them, and then each setting against the score."""
    n_panels, scored = len(space) + bool(shares), ranked(trials, study.is_high)
    n_columns = 2 if n_panels == 4 else min(n_panels, _N_COLUMNS)
    n_rows = math.ceil(n_panels / n_columns)
    with figures.drawing() as matplotlib:
        size = _PANEL_INCHES[0] * n_columns, _PANEL_INCHES[1] * n_rows + 0.7
        figure = matplotlib.figure.Figure(figsize=size, dpi=150, layout="constrained")
        panels = (figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels))
        if shares:
            axes = next(panels)
            axes.barh(range(len(shares)), list(shares.values()))
            axes.set_yticks(range(len(shares)), [figures.wrapped(name, 2, 2) for name in shares], fontsize="small")
            axes.set(xlabel="importance (PED-ANOVA)", xlim=(0, 1))
            axes.invert_yaxis()
        for dimension in sorted(space, key=lambda dimension: -shares.get(dimension.name, 0)):
            axes = next(panels)
            axes.set(ylabel=figures.wrapped(label_of((study.curve[0], study.curve[1])), _PANEL_INCHES[1] - 0.8))
            _draw_setting(matplotlib, axes, dimension, scored, [trial for trial in trials if trial.state == FAILED])
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2 * n_columns, frameon=False)
    write_file(folder, PICTURE, figures.as_bytes(figure, "png"))


def _draw_setting(matplotlib: Any, axes: Any, dimension: Dimension, scored: list[Trial], failed: list[Trial]) -> None:
    def draw(trials: list[Trial], **style: Any) -> None:
        if trials:
            axes.scatter([t.params[dimension.name] for t in trials], [t.scores[-1] for t in trials], **style)

    for state, style in _MARKS.items():
        draw([trial for trial in scored if trial.state == state], **style)
    draw(scored[:1], label=f"the best, trial {scored[0].number}", color="C1", marker="*", s=160)
    if failed:
        places = [trial.params[dimension.name] for trial in failed]
        axes.plot(places, [0.02] * len(places), "xC3", label="failed", transform=axes.get_xaxis_transform())
    axes.set(xlabel=figures.wrapped(dimension.name, _PANEL_INCHES[0] - 0.8))
    axes.grid(alpha=0.3)
    scores = [trial.scores[-1] for trial in scored]
    for axis, is_log in ((axes.xaxis, dimension.is_log), (axes.yaxis, 0 < 100 * min(scores) < max(scores))):
        if is_log:
            axes.set(**{f"{axis.axis_name}scale": "log"})
            low, high = axis.get_view_interval()
            axis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 3) if high < 100 * low else (1,), numticks=5))
            axis.set(major_formatter="{x:g}", minor_formatter=matplotlib.ticker.NullFormatter())
    if dimension.kind is None:
        names = [figures.wrapped(repr(value), 1.5, 1) for value in dimension.values]
        is_crowded = len(names) * max(map(len, names)) > 30
        axes.set_xticks(range(len(names)), names, rotation=90 if is_crowded else 0)
        axes.set(xlim=(-0.5, len(names) - 0.5))
    elif not dimension.is_log:
        axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(5, integer=dimension.is_whole))
