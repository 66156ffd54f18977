"""Lays curves out with Matplotlib, so that every axis has a name and no text covers another."""

import contextlib
import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from traxel.errors import UsageError, import_extra
from traxel.text import printable

MAX_PANELS = 36
_PANEL_INCHES = 5.0, 3.4
_LETTERS_PER_INCH = 10
_INCHES_PER_LINE = 0.22
_N_COLOURS = 10
_DASHES = ("-", "--", ":", "-.")
_UNITS = (("hours", 3600), ("minutes", 60))
# Names are the user's own text, whatever dollar signs they hold. Journals ask for fonts that stay text.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}


class Line(NamedTuple):
    """`band` holds the lower and upper ends of an interval, or nothing."""

    x: Any
    values: Sequence[float]
    band: Sequence[Sequence[float]]
    n_runs: int


class Panel(NamedTuple):
    """`x_name` is None for seconds of training."""

    title: str
    x_name: str | None
    y_name: str
    lines: Mapping[str, Line]


@contextlib.contextmanager
def drawing() -> Iterator[Any]:
    """Yields Matplotlib, in Traxel's style."""
    matplotlib = import_extra("matplotlib", "plot", "Drawing a picture")
    import_extra("matplotlib.figure", "plot", "Drawing a picture")
    with matplotlib.rc_context(_STYLE):
        yield matplotlib


def as_bytes(figure: Any, kind: str) -> bytes:
    with drawing():
        figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def wrapped(text: str, inches: float, most_lines: int = 3) -> str:
    """Text that is too long for its lines keeps its start and its end."""
    text, width = printable(text), int(inches * _LETTERS_PER_INCH)
    lines = textwrap.wrap(text, width)
    return "\n".join(lines if len(lines) <= most_lines else [*lines[: most_lines - 1], f"…{text[1 - width :]}"])


def draw_curves(panels: Sequence[Panel], labels: Sequence[str], smoothing: float) -> Any:
    if len(panels) > MAX_PANELS:
        raise UsageError(f"{len(panels)} curves match, and a picture holds {MAX_PANELS}. Name fewer, or write a CSV.")
    n_columns = _count_columns(panels)
    n_rows, width = math.ceil(len(panels) / n_columns), _PANEL_INCHES[0] * n_columns
    names = [wrapped(label, width - 1) for label in labels]
    longest = max(len(line) for name in names for line in name.split("\n"))
    n_beside = max(1, min(len(names), int(width / (longest / _LETTERS_PER_INCH + 1))))
    caption = "\n".join(wrapped(sentence, width) for sentence in _caption(panels, smoothing))
    n_lines = math.ceil(len(names) / n_beside) * max(name.count("\n") + 1 for name in names) + caption.count("\n") + 1
    with drawing() as matplotlib:
        size = width, _PANEL_INCHES[1] * n_rows + _INCHES_PER_LINE * n_lines
        figure = matplotlib.figure.Figure(figsize=size, dpi=150, layout="constrained")
        handles: dict[str, Any] = {}
        for index, panel in enumerate(panels, start=1):
            handles |= _draw_panel(matplotlib, figure.add_subplot(n_rows, n_columns, index), panel, labels)
        legend = figure.legend(
            [handles[label] for label in labels],
            [""] * len(labels),
            loc="outside lower center",
            ncols=n_beside,
            frameon=False,
            title=caption,
            title_fontsize="small",
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)  # As a label, a name that starts with an underscore would be dropped.
    return figure


def _count_columns(panels: Sequence[Panel]) -> int:
    """An environment gets a column, if each has every curve and they fit."""
    n_titles = len({panel.title for panel in panels})
    if 1 < n_titles <= 4 and n_titles * len({panel.y_name for panel in panels}) == len(panels):
        return n_titles
    return min(len(panels), 2 if len(panels) <= 4 else 3)


def _caption(panels: Sequence[Panel], smoothing: float) -> Iterator[str]:
    if counts := sorted({line.n_runs for panel in panels for line in panel.lines.values() if line.band}):
        seeds = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        yield f"Interquartile mean of {seeds} seeds, with its 95% bootstrap interval shaded."
    if smoothing:
        yield f"Moving average with a weight of {smoothing:g}."


def _draw_panel(matplotlib: Any, axes: Any, panel: Panel, labels: Sequence[str]) -> dict[str, Any]:
    x_name, unit, handles = panel.x_name, 1, {}
    if x_name is None:
        longest = max(max(line.x, default=0) for line in panel.lines.values())
        x_name, unit = next(((name, unit) for name, unit in _UNITS if longest > 3 * unit), ("seconds", 1))
        x_name = f"training time ({x_name})"
    else:
        axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    across, up = (inches - 0.8 for inches in _PANEL_INCHES)
    axes.set(
        title=wrapped(panel.title, across * 0.85), xlabel=wrapped(x_name, across), ylabel=wrapped(panel.y_name, up)
    )
    axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(5, steps=[1, 2, 5], integer=bool(panel.x_name)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    for label, line in panel.lines.items():
        n_rounds, colour = divmod(labels.index(label), _N_COLOURS)
        style = {"color": f"C{colour}", "linestyle": _DASHES[n_rounds % len(_DASHES)]}
        (handles[label],) = axes.plot(line.x / unit, line.values, marker="." if len(line.x) < 30 else "", **style)
        if line.band:
            axes.fill_between(line.x / unit, *line.band, color=style["color"], alpha=0.2, linewidth=0)
    return handles
