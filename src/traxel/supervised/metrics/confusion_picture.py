"""Draws a confusion matrix for TensorBoard."""

from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageDraw, ImageFont

_MARGIN = 44
_CELL = 40
_MOST_CLASSES_WITH_COUNTS = 25
_DARKEST = np.array([8, 81, 156])


def draw_confusion(counts: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    """Shades each cell by its share of its row, so that a rare class shows as clearly as a common one."""
    n = len(counts)
    cell = _CELL if n <= _MOST_CLASSES_WITH_COUNTS else max(_CELL * _MOST_CLASSES_WITH_COUNTS // n, 1)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    colours = (255 + shares[..., None] * (_DARKEST - 255)).astype(np.uint8)
    picture = Image.new("RGB", (_MARGIN + max(n * cell, 4 * _CELL), _MARGIN + n * cell), "white")
    picture.paste(Image.fromarray(colours.repeat(cell, 0).repeat(cell, 1)), (_MARGIN, _MARGIN))
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.load_default(12)
    pen.text((_MARGIN, 4), "predicted class", "black")
    pen.text((4, _MARGIN - 18), "true", "black")
    centres = _MARGIN + cell * (np.arange(n) + 0.5)
    for index in range(0, n, -(-_CELL // cell)):
        pen.text((centres[index], _MARGIN - 10), str(index), "black", anchor="mm")
        pen.text((_MARGIN - 6, centres[index]), str(index), "black", anchor="rm")
    for row, column in np.argwhere(counts > 0) if cell == _CELL else ():
        count, ink = counts[row, column], "white" if shares[row, column] > 0.5 else "black"
        text = f"{count:.5g}" if count < 1e5 else f"{count / 1e3:.0f}k"
        pen.text((centres[column], centres[row]), text, ink, anchor="mm")
    return np.asarray(picture)
