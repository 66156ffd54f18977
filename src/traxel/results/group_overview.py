"""Shows a group in TensorBoard: one curve for all the seeds of a point, with its interval."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from traxel.jaxboard.layouts import Series
from traxel.jaxboard.rewinding import Scope
from traxel.jaxboard.run_writer import RunWriter
from traxel.results.curves import Points, read_scalars
from traxel.results.statistics import joined_curves
from traxel.trainer import Trainer
from traxel.trainer.tracking.overview import BAND_PREFIX, PREFIX, ROOT, Overview, band_of, layout_with

_MOST_POINTS = 500
_DESCRIPTIONS = (
    "The interquartile mean of {} over a group's seeds.",
    "The lower end of the 95% bootstrap interval of {} over a group's seeds.",
    "The upper end of the 95% bootstrap interval of {} over a group's seeds.",
)


def overview_of(trainer: Trainer) -> dict[str, Points]:
    """It goes by the history, since a run that an earlier release has finished has no overview in its files."""
    curves: dict[str, Points] = {}
    for _, step, points in Overview(trainer.list_metrics()).points_of(trainer.history):
        for (folder, tag), value in points.items():
            if folder == ROOT:
                curves.setdefault(tag, []).append((step, value))
    return curves


def write_group_overview(folder: Path, of_runs: Sequence[Mapping[str, Points]]) -> None:
    """Joins the runs' overviews in `folder`, in place of its last. If nothing has changed, nor does a file."""
    curves: dict[str, Points] = {}
    descriptions, charts = {}, dict[str, list[Series]]()
    for tag in sorted({tag for run in of_runs for tag in run}):
        seeds = [run[tag] for run in of_runs if run.get(tag)]
        last_steps = [max(points[-1][0] for points in run.values() if points) for run in of_runs if run.get(tag)]
        if len(seeds) > 1 and (rows := joined_curves(seeds, last_steps, _MOST_POINTS)):
            headline = tag.removeprefix(PREFIX)
            band = band_of(f"{headline}/over_seeds")._replace(value=f"{tag}/over_seeds")
            charts[f"{headline} over seeds"] = [band]
            for column, (name, description) in enumerate(zip(band, _DESCRIPTIONS, strict=True), start=1):
                curves[name] = [(row[0], float(np.float32(row[column]))) for row in rows]
                descriptions[name] = description.format(tag)
    if not curves or curves.items() <= read_scalars(folder).items():
        return
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((writer := RunWriter(folder, ROOT)).release)
        writer.rewind(0, Scope((PREFIX, BAND_PREFIX)))
        writer.layout(layout_with(charts))
        for tag, points in curves.items():
            writer.describe(tag, descriptions[tag])
            for step, value in points:
                writer.scalar(tag, value, step)
