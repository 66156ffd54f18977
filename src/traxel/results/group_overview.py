"""Shows a group in TensorBoard: one curve for all the seeds of a point, with its interval."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from traxel.jaxboard import SummaryWriter
from traxel.jaxboard.layouts import Series
from traxel.results.curves import Points, read_scalars
from traxel.results.groups import joined_curves
from traxel.trainer.tracking.overview import PREFIX, band_of, layout_with

_MOST_POINTS = 500
_DESCRIPTIONS = (
    "The interquartile mean of {} over a group's seeds.",
    "The lower end of the 95% bootstrap interval of {} over a group's seeds.",
    "The upper end of the 95% bootstrap interval of {} over a group's seeds.",
)


def write_group_overview(folder: Path, runs: Sequence[Path]) -> None:
    """Joins the runs' overviews in `folder`, in place of what that showed. If nothing has changed, nor does a file."""
    of_runs = [read_scalars(run) for run in runs]
    curves: dict[str, Points] = {}
    descriptions, charts = {}, dict[str, list[Series]]()
    for tag in sorted({tag for run in of_runs for tag in run if tag.startswith(PREFIX)}):
        seeds = [run[tag] for run in of_runs if run.get(tag)]
        if len(seeds) > 1 and (rows := joined_curves(seeds, _MOST_POINTS)):
            headline = tag.removeprefix(PREFIX)
            band = band_of(f"{headline}/over_seeds")._replace(value=f"{tag}/over_seeds")
            charts[f"{headline} over seeds"] = [band]
            for column, (name, description) in enumerate(zip(band, _DESCRIPTIONS, strict=True), start=1):
                curves[name] = [(row[0], float(np.float32(row[column]))) for row in rows]
                descriptions[name] = description.format(tag)
    if not curves or curves.items() <= read_scalars(folder).items():
        return
    with SummaryWriter(folder, start_step=0) as writer:
        writer.layout(layout_with(charts))
        for tag, points in curves.items():
            writer.describe(tag, descriptions[tag])
            for step, value in points:
                writer.scalar(tag, value, step)
