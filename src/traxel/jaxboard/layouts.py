"""Lays out the charts of the Custom Scalars tab."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorboard.plugins.custom_scalar import layout_pb2

from traxel.errors import UsageError

TAG = "custom_scalars__config__"
PLUGIN = "custom_scalars"


class Band(NamedTuple):
    """A curve with the area between two others shaded, for `SummaryWriter.layout`. All three lie in one folder.

    Attributes:
      value: The tag of the curve.
      lower: The tag of the band's lower edge.
      upper: The tag of the band's upper edge.
    """

    value: str
    lower: str
    upper: str


Series = str | re.Pattern[str] | Band
Layout = Mapping[str, Mapping[str, Series | Sequence[Series]]]
"""The curves of each chart, by the titles of its category and of itself."""


def encode_layout(categories: Layout) -> bytes:
    if not isinstance(categories, Mapping) or not all(isinstance(each, Mapping) for each in categories.values()):
        raise UsageError(f"A layout must be like {{'Category': {{'Chart': ['tag', ...]}}}}, but is {categories!r}.")
    layout = layout_pb2.Layout()
    for title, charts in categories.items():
        layout.category.add(title=str(title), chart=[_chart(str(name), series) for name, series in charts.items()])
    return layout.SerializeToString()


def _chart(title: str, given: Any) -> layout_pb2.Chart:
    series = list(given) if isinstance(given, list | tuple) and not isinstance(given, Band) else [given]
    if series and all(isinstance(each, str | re.Pattern) for each in series):
        patterns = [f"{re.escape(each)}$" if isinstance(each, str) else each.pattern for each in series]
        return layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=patterns))
    bands = [each if isinstance(each, Band) else Band(each, each, each) for each in series]
    if not bands or not all(isinstance(tag, str) for band in bands for tag in band):
        raise UsageError(
            f"The chart {title!r} must be a list of tags and compiled patterns, or of tags and Bands, but is {given!r}."
        )
    margin = layout_pb2.MarginChartContent(series=[band._asdict() for band in bands])
    return layout_pb2.Chart(title=title, margin=margin)
