"""The few curves that say whether a run is learning, under tags that TensorBoard shows first."""

import re
from collections.abc import Iterable, Mapping

from traxel.jaxboard.layouts import Band, Series
from traxel.trainer.tracking.curves import EVAL
from traxel.trainer.tracking.metrics import Metric

# TensorBoard sorts its cards and the metrics of HParams by tag, and capitals come first.
PREFIX = "Overview/"
SPREAD_PREFIX = "spread/"

# Every layout has both, since TensorBoard merges only those categories that the first run has.
LEARNING, TIME = "Is it learning?", "Where the time goes"
_TIME_CHARTS: dict[str, list[Series]] = {
    "seconds": [re.compile("timing/(?!compilation$)")],
    "steps per second": [re.compile("rl/n_interactions_per_second$|training/steps per second$")],
    "seconds of compiling": ["timing/compilation"],
}


def band_of(headline: str) -> Band:
    return Band(f"{PREFIX}{headline}", f"{SPREAD_PREFIX}{headline}/lower", f"{SPREAD_PREFIX}{headline}/upper")


def chart_of(headline: str) -> str:
    return headline.partition("/")[0]


def layout_with(charts: Mapping[str, list[Series]]) -> dict[str, dict[str, list[Series]]]:
    return {LEARNING: {title.replace("_", " "): series for title, series in charts.items()}, TIME: _TIME_CHARTS}


class Overview:
    """Copies the metrics that have a `headline`. If none has, it copies whatever evaluation logs."""

    def __init__(self, metrics: Iterable[Metric] = ()) -> None:
        self._headlines = {metric.headline: metric for metric in metrics if metric.headline}
        self._modes = {metric.mode for metric in self._headlines.values()}

    def reads(self, mode: str) -> bool:
        return mode in (self._modes or (EVAL,))

    def points(self, mode: str, numbers: Mapping[str, float]) -> dict[str, float]:
        """Takes what a subfolder gets at one step."""
        if not self.reads(mode):
            return {}
        if not self._headlines:
            return {f"{PREFIX}{tag}/{EVAL}": number for tag, number in numbers.items()}
        points = {}
        for headline, metric in self._headlines.items():
            if metric.mode == mode and metric.tag in numbers:
                band, value = band_of(headline), numbers[metric.tag]
                points[band.value] = value
                if metric.spread and metric.spread in numbers:
                    points |= {band.lower: value - numbers[metric.spread], band.upper: value + numbers[metric.spread]}
        return points

    def descriptions(self) -> dict[str, str]:
        described = {}
        for headline, metric in self._headlines.items():
            band = band_of(headline)
            described[band.value] = f"{metric.description} It repeats {metric.tag} of the folder {metric.mode}.".strip()
            if metric.spread:
                described[band.lower] = f"{metric.tag} less {metric.spread}: an edge of a band in Custom Scalars."
                described[band.upper] = f"{metric.tag} plus {metric.spread}: an edge of a band in Custom Scalars."
        return described

    def layout(self) -> dict[str, dict[str, list[Series]]]:
        charts: dict[str, list[Series]] = {}
        for headline, metric in sorted(self._headlines.items()):
            band = band_of(headline)
            charts.setdefault(chart_of(headline), []).append(band if metric.spread else band.value)
        return layout_with(charts)
