"""Animated GIFs, which are the videos that TensorBoard can show."""

import io
import itertools
import math
from typing import Any

import numpy.typing as npt
from PIL import Image

_MAX_FRAME_RATE = 50  # Browsers play a faster GIF at a tenth of a second for each frame.


class Gif:
    """Collects RGB frames. Above 50 a second some are dropped, so that it plays in real time."""

    def __init__(self, frames_per_second: float) -> None:
        self._stride = math.ceil(frames_per_second / _MAX_FRAME_RATE)
        self._hundredths = 100 * self._stride / frames_per_second
        self._n_offered = 0
        self.pictures: list[Image.Image] = []

    def add(self, frame: npt.NDArray[Any]) -> None:
        if self._n_offered % self._stride == 0:
            self.pictures.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
        self._n_offered += 1

    def encode(self) -> bytes:
        # The format counts whole hundredths of a second. Rounding the running total keeps the length right.
        ends = [10 * round(index * self._hundredths) for index in range(len(self.pictures) + 1)]
        durations = [end - start for start, end in itertools.pairwise(ends)]
        first, *rest = self.pictures
        data = io.BytesIO()
        first.save(data, "GIF", save_all=True, append_images=rest, duration=durations if rest else durations[0], loop=0)
        return data.getvalue()
