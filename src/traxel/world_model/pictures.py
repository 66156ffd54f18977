"""Draws predicted against true trajectories: numbers as curves, and images as rows of frames."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageColor, ImageDraw, ImageFont

from traxel.models.model import Tree
from traxel.models.names import names_of
from traxel.models.world.frames import Layout, is_frame
from traxel.models.world.ranges import Range

MOST_SEQUENCES = 4

_MOST_ELEMENTS, _MOST_IMAGES = 8, 3
_MOST_FRAME_SEQUENCES, _MOST_CONTEXT_FRAMES, _MOST_PREDICTED_FRAMES = 2, 2, 10
_TRUE, _PREDICTED, _CONTEXT, _RULES = "#404040", "#d62728", "#dce9f5", "#a0a0a0"

# In pixels.
_PLOT_WIDTH, _PLOT_HEIGHT, _LEAST_FRAME_SIDE = 200, 90, 80
_LINE, _GAP, _TICK, _DOT, _AXIS_LABELS, _ROW_LABELS = 18, 6, 3, 2, 62, 70

Array = npt.NDArray[Any]


class Trajectories(NamedTuple):
    """Each is [sequence, time, ...]. `true` begins with the context, and `predicted` after it."""

    true: Tree
    predicted: Tree


class _Part(NamedTuple):
    """One element of the observations, or one image."""

    name: str
    true: Array
    predicted: Array

    @property
    def horizons(self) -> Array:
        """Of each true step. The context ends at 0."""
        return np.arange(-self.true.shape[1], 0) + self.predicted.shape[1] + 1


def draw_trajectories(trajectories: Trajectories, space: Range) -> npt.NDArray[np.uint8]:
    """Returns one RGB picture, of the first few images and the first few other elements."""
    names = [name or "observation" for name in names_of(trajectories.true)]
    parts = list(zip(space.leaves, map(_Part, names, *map(space.flatten, trajectories)), strict=True))
    images = [part for leaf, part in parts if is_frame(leaf)]
    elements = itertools.chain.from_iterable(_elements_of(part) for leaf, part in parts if not is_frame(leaf))
    blocks = [_draw_frames(part) for part in images[:_MOST_IMAGES]]
    if shown := list(itertools.islice(elements, _MOST_ELEMENTS)):
        blocks.append(_draw_curves(shown))
    picture, _ = _canvas(max(block.width for block in blocks), sum(block.height for block in blocks))
    for block, top in zip(blocks, itertools.accumulate((block.height for block in blocks), initial=0), strict=False):
        picture.paste(block, (0, top))
    return np.asarray(picture)


def _elements_of(part: _Part) -> Iterator[_Part]:
    for index in np.ndindex(part.true.shape[2:]):
        name = f"{part.name}{list(index) if index else ''}"
        yield _Part(name, part.true[:, :, *index].astype(float), part.predicted[:, :, *index].astype(float))


def _draw_curves(elements: Sequence[_Part]) -> Image.Image:
    """A column for each sequence and a row for each element."""
    n_sequences = len(elements[0].true)
    width, height = _AXIS_LABELS + _PLOT_WIDTH, _PLOT_HEIGHT + 2 * _LINE + _GAP
    picture, pen = _canvas(max(n_sequences, 2) * width + 2 * _GAP, len(elements) * height + 3 * _LINE)
    _draw_legend(pen, {"true": _TRUE, "predicted": _PREDICTED, "context, which the model is given": _CONTEXT})
    for column in range(n_sequences):
        left = _AXIS_LABELS + column * width
        for row, element in enumerate(elements):
            _draw_plot(pen, element, column, left, 3 * _LINE + row * height - _GAP)
        pen.text((left + _PLOT_WIDTH / 2, picture.height - _GAP), "steps after the context", _TRUE, anchor="ms")
    return picture


def _draw_plot(pen: ImageDraw.ImageDraw, element: _Part, sequence: int, left: int, top: int) -> None:
    true, predicted, horizons = element.true[sequence], element.predicted[sequence], element.horizons
    right, bottom, n_context = left + _PLOT_WIDTH, top + _PLOT_HEIGHT, len(true) - len(predicted)
    values = np.concatenate([true, predicted[np.isfinite(predicted)]])
    low, high = (values.min(), values.max()) if np.ptp(values) else (values[0] - 1, values[0] + 1)
    x_of = functools.partial(np.interp, xp=horizons[[0, -1]] + [-0.5, 0.5], fp=[left, right])
    y_of = functools.partial(np.interp, xp=[low, high], fp=[bottom - _GAP, top + _GAP])

    if n_context:
        pen.rectangle([left, top, x_of(0.5), bottom], _CONTEXT)
    pen.rectangle([left, top, right, bottom], outline=_RULES)
    pen.text((left, top - _TICK), element.name, "black", anchor="ld")
    for value in _round_values(low, high, 5):
        pen.line([left - _TICK, y_of(value), left, y_of(value)], _RULES)
        pen.text((left - _GAP, y_of(value)), f"{value:.5g}", _TRUE, anchor="rm")
    for horizon in {round(value) for value in _round_values(horizons[0], horizons[-1], 7)}:
        pen.line([x_of(horizon), bottom, x_of(horizon), bottom + _TICK], _RULES)
        pen.text((x_of(horizon), bottom + _TICK), str(horizon), _TRUE, anchor="ma")

    going_on = np.concatenate([true[:n_context][-1:], predicted])
    for colour, curve in (_TRUE, true), (_PREDICTED, going_on):
        points = np.stack([x_of(horizons[-len(curve) :]), y_of(curve)], axis=1)[np.isfinite(curve)]
        pen.line(points.ravel().tolist(), colour)
        for point in points[1:] if curve is going_on and n_context else points:
            pen.ellipse([*(point - _DOT), *(point + _DOT)], colour)


def _round_values(low: float, high: float, most: int) -> Array:
    """Returns the ticks of an axis: multiples of 1, 2 or 5 times a power of ten."""
    least_step = (high - low) / most or 1
    steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(least_step))
    step = steps[steps >= least_step][0]
    return step * np.arange(np.ceil(low / step), np.floor(high / step) + 1) + 0.0  # No "-0".


def _draw_frames(image: _Part) -> Image.Image:
    """For each sequence a row of true frames, and below it the predicted ones."""
    n_predicted = image.predicted.shape[1]
    n_context = image.true.shape[1] - n_predicted
    ahead = np.unique(np.linspace(1, n_predicted, _MOST_PREDICTED_FRAMES).round().astype(int))
    horizons = [*image.horizons[:n_context][-_MOST_CONTEXT_FRAMES:], *ahead]
    true, predicted = _as_rgb(*(frames[:_MOST_FRAME_SEQUENCES] for frames in image[1:]))
    zoom = -(-_LEAST_FRAME_SIDE // max(true.shape[2:4]))
    height, width = (zoom * side + _GAP for side in true.shape[2:4])
    pair_height, top = 2 * height + _GAP, 3 * _LINE

    picture, pen = _canvas(_ROW_LABELS + max(len(horizons) * width, 2 * _PLOT_WIDTH), top + len(true) * pair_height)
    _draw_legend(pen, {f"context of {image.name}, which the model is given": _CONTEXT})
    pen.text((_GAP, top - _GAP), "steps after", _TRUE, anchor="ld")
    for column, horizon in enumerate(horizons):
        left = _ROW_LABELS + column * width
        if horizon <= 0:
            pen.rectangle(
                [left - _GAP / 2, top - _LINE - _GAP, left + width - _GAP / 2, picture.height - _GAP], _CONTEXT
            )
        pen.text((left + (width - _GAP) / 2, top - _GAP), str(horizon), _TRUE, anchor="md")
    for sequence in range(len(true)):
        rows = [("true", _TRUE, true, n_context), ("predicted", _PREDICTED, predicted, 0)]
        for row, (label, colour, frames, n_before) in enumerate(rows):
            y = top + sequence * pair_height + row * height
            pen.text((_GAP, y + (height - _GAP) / 2), label, colour, anchor="lm")
            for column, horizon in enumerate(horizons):
                if (time := n_before + horizon - 1) >= 0:
                    frame = frames[sequence, time].repeat(zoom, axis=0).repeat(zoom, axis=1)
                    x = _ROW_LABELS + column * width
                    picture.paste(Image.fromarray(frame), (x, y))
                    pen.rectangle([x - 1, y - 1, x + width - _GAP, y + height - _GAP], outline=colour)
    return picture


def _as_rgb(true: Array, predicted: Array) -> list[npt.NDArray[np.uint8]]:
    """The true frames span black to white. Where channels are neither grey nor RGB, each gets a hue."""
    layout = Layout.of(true.shape[2:])
    n_channels = layout.n_channels
    hues = [ImageColor.getrgb(f"hsv({360 * index // n_channels},100%,100%)") for index in range(n_channels)]
    colours = np.ones((1, 3)) if n_channels == 1 else np.array(hues)
    mixed = [layout.channels_last(frames.astype(np.float32) - true.min()) @ colours for frames in (true, predicted)]
    brightest = mixed[0].max() or 1
    return [np.nan_to_num(255 * frames / brightest).clip(0, 255).round().astype(np.uint8) for frames in mixed]


def _draw_legend(pen: ImageDraw.ImageDraw, colours: dict[str, str]) -> None:
    left, side = float(_GAP), _LINE - _GAP
    for label, colour in colours.items():
        pen.rectangle([left, _GAP, left + side, _GAP + side], colour, _RULES)
        pen.text((left + _LINE, _GAP + side / 2), label, "black", anchor="lm")
        left += 2 * _LINE + pen.textbbox((0, 0), label)[2]


def _canvas(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    picture = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.load_default(12)
    return picture, pen
