"""Reads back the histograms of layers."""

import operator

import numpy as np

from tests.support import events

_STATISTICS = operator.attrgetter("min", "max", "num", "sum", "sum_squares")


def histograms(folder):
    """The least, greatest, count, sum and sum of squares of each, by tag and step."""
    read = events.read(folder)
    return {
        tag: {point.step: _STATISTICS(point.histogram_value) for point in read.Histograms(tag)}
        for tag in read.Tags()["histograms"]
    }


def assert_summarizes(histogram, array, tolerance=1e-5):
    values = np.asarray(array, np.float64)
    expected = [values.min(), values.max(), values.size, values.sum(), np.square(values).sum()]
    np.testing.assert_allclose(histogram, expected, rtol=tolerance, atol=tolerance)


def assert_logged(folder, kind, step, by_name, tolerance=1e-5):
    """These arrays and no others have a histogram and a norm at the step."""
    logged, norms = histograms(folder), events.scalars(folder)
    assert {tag for tag in logged if tag.startswith(f"{kind}/")} == {f"{kind}/{name}" for name in by_name}
    for name, array in by_name.items():
        assert_summarizes(logged[f"{kind}/{name}"][step], array, tolerance)
        norm = dict(norms[f"{kind}_l2/{name}"])[step]
        np.testing.assert_allclose(norm, np.sqrt(np.square(array).sum()), rtol=tolerance, atol=tolerance)
