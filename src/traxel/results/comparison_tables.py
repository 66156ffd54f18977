"""A comparison as tables for people, and as files."""

from collections.abc import Callable, Mapping
from typing import Any

from traxel.results.tables import as_csv, as_json, as_markdown, escape_markdown

Comparison = Mapping[str, Any]
Rows = list[list[str]]

_ALL = "all"


def tables_of(comparison: Comparison) -> dict[str, Rows]:
    """Returns the rows of each table, with its header, by its title."""
    scored = f"{comparison['metric']}: the interquartile mean over runs, with its 95% interval"
    tables = {
        "Settings that differ": _settings(comparison["settings"]),
        scored: _without_blank_columns(_scores(comparison["scores"])),
        "The probability that a run ends better than one of the other": _without_blank_columns(
            _improvements(comparison["improvements"])
        ),
    }
    return {title: rows for title, rows in tables.items() if len(rows) > 1}


def _settings(settings: Mapping[str, Mapping[str, str | None]]) -> Rows:
    """Whichever there are more of, settings or labels, go down the page."""
    labels = list(next(iter(settings.values()), ()))
    rows = [["", *labels], *([name, *(texts[label] or "" for label in labels)] for name, texts in settings.items())]
    return rows if len(settings) >= len(labels) else list(map(list, zip(*rows, strict=True)))


def _scores(scores: list[Any]) -> Rows:
    rows = [["", "environment", "runs", "step", "final", "best", "threshold", "reached", "median steps", "median time"]]
    for score in scores:
        first, last = (extreme(run["step"] for run in score["runs"]) for extreme in (min, max))
        steps = f"{first:,}" if first == last else f"{first:,} to {last:,}"
        estimates = [_estimate(score[name], "iqm", ".4g") for name in ("final", "best")]
        n_runs = f"{score['n_runs']}" + (f", {score['n_diverged']} diverged" if score["n_diverged"] else "")
        rows.append([score["label"], score["environment"], n_runs, steps, *estimates, *_reached(score)])
    return rows


def _reached(score: Mapping[str, Any]) -> list[str]:
    if not (reached := score.get("threshold")):
        return [""] * 4
    steps = "not reached" if reached["steps"] is None else f"{reached['steps']:,.0f}"
    seconds = "" if reached["seconds"] is None else f"{reached['seconds']:,.1f} s"
    return [f"{reached['value']:g}", f"{reached['n_reached']} of {score['n_runs']}", steps, seconds]


def _improvements(improvements: list[Any]) -> Rows:
    rows = [["", "against", "environment", "probability", "verdict"]]
    for each in improvements:
        probability = _estimate(each, "probability", ".2f")
        rows.append([each["label"], each["over"], _environment(each), probability, each["verdict"]])
    return rows


def _environment(improvement: Mapping[str, Any]) -> str:
    return _ALL if improvement["environment"] is None else improvement["environment"]


def _estimate(estimate: Mapping[str, Any], name: str, form: str) -> str:
    value, low, high = estimate[name], estimate["low"], estimate["high"]
    return f"{value:{form}}" if low is None else f"{value:{form}} ({low:{form}} to {high:{form}})"


def _without_blank_columns(rows: Rows) -> Rows:
    return [list(row) for row in zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)]


def _markdown(comparison: Comparison) -> bytes:
    parts = [f"**{escape_markdown(title)}**\n\n{as_markdown(rows)}" for title, rows in tables_of(comparison).items()]
    return ("\n\n".join([*parts, *map(escape_markdown, comparison["notes"])]) + "\n").encode()


def _csv(comparison: Comparison) -> bytes:
    """One table, with a row for each label and environment."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for score in comparison["scores"]:
        row = rows[score["label"], score["environment"]] = {"metric": comparison["metric"]}
        row |= {name: score[name] for name in ("n_runs", "n_diverged")}
        for name in ("final", "best", "threshold"):
            row |= {f"{name}_{part}": value for part, value in score.get(name, {}).items()}
        row |= {f"setting:{name}": texts[score["label"]] for name, texts in comparison["settings"].items()}
    for each in comparison["improvements"]:
        row = rows.setdefault((each["label"], _environment(each)), {"metric": comparison["metric"]})
        row |= {f"{part}:{each['over']}": each[part] for part in ("probability", "low", "high", "verdict")}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    return as_csv([["label", "environment", *columns], *([*key, *map(row.get, columns)] for key, row in rows.items())])


FORMATS: dict[str, Callable[[Comparison], bytes]] = {
    ".json": lambda comparison: f"{as_json(comparison, indent=2)}\n".encode(),
    ".csv": _csv,
    ".md": _markdown,
}
