"""Writes the frames of episodes to a GIF or an MP4."""

import contextlib
import fractions
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from traxel.errors import UsageError, import_extra
from traxel.jaxboard.animation import Gif
from traxel.output_files import check_suffix, replacing

MAX_GIF_PIXELS = 500_000_000
"""A GIF is held in memory until its end, at a byte for each pixel."""

AddFrame = Callable[[Any], None]


@contextlib.contextmanager
def video_file(path: Path, frames_per_second: float, overwrite: bool) -> Iterator[AddFrame]:
    """Yields a function that takes each RGB frame."""
    writing = _writing_gif if check_suffix("video", path, (".gif", ".mp4")) == ".gif" else _writing_mp4
    with replacing(path, overwrite=overwrite) as scratch, writing(scratch, frames_per_second) as add_frame:
        yield add_frame


@contextlib.contextmanager
def _writing_gif(path: Path, frames_per_second: float) -> Iterator[AddFrame]:
    gif = Gif(frames_per_second)

    def add_frame(frame: Any) -> None:
        if (len(gif.pictures) + 1) * frame[..., 0].size > MAX_GIF_PIXELS:
            raise UsageError(
                f"A GIF holds {len(gif.pictures):,} frames of this size, and the episodes are longer. "
                "Name an .mp4, which has no limit; or lower n_video_episodes or max_timestep."
            )
        gif.add(frame)

    yield add_frame
    path.write_bytes(gif.encode())


@contextlib.contextmanager
def _writing_mp4(path: Path, frames_per_second: float) -> Iterator[AddFrame]:
    av = import_extra("av", "video", "Writing an MP4")
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=fractions.Fraction(frames_per_second).limit_denominator(1001))
        stream.pix_fmt = "yuv420p"  # What every player knows. It needs even sides.

        def add_frame(frame: Any) -> None:
            even = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = even.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(even), "rgb24")))

        yield add_frame
        container.mux(stream.encode())
