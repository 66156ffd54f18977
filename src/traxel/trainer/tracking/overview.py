"""The few curves that say whether a run is learning: under tags that TensorBoard shows first, and as charts."""

import re
from collections.abc import Iterable, Iterator, Mapping

from traxel.errors import UsageError
from traxel.jaxboard.layouts import Band, Series
from traxel.trainer.tracking.curves import EVAL, Curve
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import COMPILATION_SECONDS

ROOT = ""
"""The run's own folder has the overview and HParams, since that tab offers only the metrics in and below its folder."""

# TensorBoard sorts its cards and the metrics of HParams by tag, and capitals come first.
PREFIX = "Overview/"
BAND_PREFIX = "with_spread/"

_TIME_CHARTS: dict[str, list[Series]] = {
    "seconds": [re.compile(f"(?!{COMPILATION_SECONDS.tag}$)timing/")],
    "steps per second": [re.compile("rl/n_interactions_per_second$|training/steps per second$")],
    "seconds of compiling": [COMPILATION_SECONDS.tag],
}


def band_of(name: str) -> Band:
    return Band(*(f"{BAND_PREFIX}{name}/{part}" for part in Band._fields))


def layout_with(charts: Mapping[str, list[Series]]) -> dict[str, dict[str, list[Series]]]:
    """Every layout has both categories, since TensorBoard merges only those that the first run has."""
    learning = {title.replace("_", " "): series for title, series in charts.items()}
    return {"Is it learning?": learning, "Where the time goes": _TIME_CHARTS}


class Overview:
    """Repeats the metrics that have a `headline`. If none has, it repeats whatever evaluation logs.

    The lines of a chart with a spread share three tags, each in its own folder. So each has a colour of its own, and
    TensorBoard does not complain of missing tags, as it does of any chart with two bands.
    """

    def __init__(self, metrics: Iterable[Metric] = ()) -> None:
        self._headlines = {metric.headline: metric for metric in metrics if metric.headline}
        self._modes = {metric.mode for metric in self._headlines.values()} or {EVAL}
        self._charts: dict[str, list[str]] = {}
        for headline in sorted(self._headlines):
            self._charts.setdefault(headline.partition("/")[0], []).append(headline)
        self._bands: dict[str, Band] = {}
        for chart, headlines in self._charts.items():
            lines = [self._headlines[headline] for headline in headlines]
            if any(metric.spread for metric in lines):
                if len({metric.mode for metric in lines}) < len(lines):
                    raise UsageError(
                        f"The chart {chart!r} has a spread, so each of its metrics needs a mode of its own. "
                        f"Begin one of the headlines {headlines} with another word."
                    )
                self._bands |= dict.fromkeys(headlines, band_of(chart))

    def points(self, mode: str, numbers: Mapping[str, float]) -> dict[Curve, float]:
        """Takes what a subfolder gets at one step."""
        if mode not in self._modes:
            return {}
        if not self._headlines:
            return {(ROOT, f"{PREFIX}{tag}/{EVAL}"): number for tag, number in numbers.items()}
        points = {}
        for headline, metric in self._headlines.items():
            if metric.mode == mode and metric.tag in numbers:
                points[ROOT, f"{PREFIX}{headline}"] = value = numbers[metric.tag]
                if band := self._bands.get(headline):
                    spread = numbers.get(metric.spread or "", 0)
                    points |= {(mode, tag): value + sign * spread for tag, sign in zip(band, (0, -1, 1), strict=True)}
        return points

    def points_of(self, history: History) -> Iterator[tuple[str, int, dict[Curve, float]]]:
        """Yields a mode, a step and the `points` of that, for a whole run."""
        for mode in sorted(self._modes):
            yield from ((mode, step, self.points(mode, numbers)) for step, numbers in history.by_step(mode).items())

    def descriptions(self) -> dict[Curve, str]:
        described = {}
        for headline, metric in self._headlines.items():
            source = f"It repeats {metric.tag} of the folder {metric.mode}."
            described[ROOT, f"{PREFIX}{headline}"] = f"{metric.description} {source}".strip()
            for tag in self._bands.get(headline, ()):
                described[metric.mode, tag] = (
                    "For Custom Scalars: a mean, less and plus its standard deviation, if any."
                )
        return described

    def layout(self) -> dict[str, dict[str, list[Series]]]:
        charts: dict[str, list[Series]] = {}
        for chart, headlines in self._charts.items():
            band = self._bands.get(headlines[0])
            charts[chart] = [band] if band else [f"{PREFIX}{headline}" for headline in headlines]
        return layout_with(charts)
