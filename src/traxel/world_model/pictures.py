"""Draws predicted against true trajectories."""

from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageDraw

_MOST_SEQUENCES, _MOST_ELEMENTS = 4, 8
_PANEL = np.array([200, 90])
_MARGIN = 8


def draw_trajectories(
    true: npt.NDArray[Any], predicted: npt.NDArray[Any], lengths: npt.NDArray[Any]
) -> npt.NDArray[np.uint8]:
    """A column for each sequence and a row for each element. The truth is grey, and the prediction for its end red."""
    chosen = np.unique(np.linspace(0, (lengths == lengths.max()).sum() - 1, _MOST_SEQUENCES).astype(int))
    true, predicted = (x[chosen].reshape(len(chosen), x.shape[1], -1)[..., :_MOST_ELEMENTS] for x in (true, predicted))
    n_steps = true.shape[1]
    picture = Image.new("RGB", (len(chosen) * _PANEL[0], true.shape[2] * _PANEL[1]), "white")
    pen = ImageDraw.Draw(picture)
    for column, row in np.ndindex(len(chosen), true.shape[2]):
        curves = {"grey": true[column, :, row], "red": np.nan_to_num(predicted[column, :, row])}
        low, high = min(map(min, curves.values())), max(map(max, curves.values()))
        corner = _PANEL * [column, row]
        pen.rectangle([*corner, *(corner + _PANEL - 1)], outline="lightgrey")
        for colour, values in curves.items():
            shares = np.stack(
                [np.arange(n_steps - len(values), n_steps) / max(n_steps - 1, 1), (high - values) / (high - low or 1)],
                axis=1,
            )
            points = corner + _MARGIN + shares * (_PANEL - 2 * _MARGIN)
            pen.line(points.ravel().tolist(), colour)
            for point in points:
                pen.ellipse([*(point - 2), *(point + 2)], colour)
    return np.asarray(picture)
