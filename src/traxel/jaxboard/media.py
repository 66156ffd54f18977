"""Encodes arrays as the pictures, sounds and histograms that summaries hold."""

import io
import math
import wave
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from traxel.errors import UsageError
from traxel.jaxboard.animation import Gif
from traxel.settings.checks import check_count, check_positive, optional

_CHANNEL_COUNTS = (1, 3, 4)


def encode_image(image: npt.ArrayLike) -> Summary.Image:
    pixels = _to_pixels(image)
    png = io.BytesIO()
    Image.fromarray(pixels if pixels.shape[2] == 4 else to_rgb(pixels)).save(png, format="PNG")
    return _png_summary(png)


def encode_video(frames: Iterable[npt.ArrayLike], frames_per_second: float) -> Summary.Image:
    gif = Gif(check_positive("frames_per_second", frames_per_second))
    for frame in frames:
        gif.add(to_rgb(frame))
    if len(sizes := {picture.size for picture in gif.pictures}) != 1:
        raise UsageError(f"A video needs one or more frames of one size, but has the sizes {sorted(sizes)}.")
    width, height = sizes.pop()
    return Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif.encode())


def to_rgb(image: npt.ArrayLike) -> npt.NDArray[np.uint8]:
    pixels = _to_pixels(image)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels[..., :3])


def tile_images(images: npt.ArrayLike, rows: int | None, cols: int | None) -> npt.NDArray[np.uint8]:
    """Lays [N, H, W] or [N, H, W, C] out row by row. Spare cells are black; no image is dropped."""
    batch = np.asarray(images)
    if batch.ndim not in (3, 4) or not len(batch):
        raise UsageError(f"Images must have shape [N, H, W] or [N, H, W, C], but have {batch.shape}.")
    rows, cols = optional(check_count)("rows", rows), optional(check_count)("cols", cols)
    n_cols = cols or math.ceil(len(batch) / (rows or 1))
    n_rows = rows or math.ceil(len(batch) / n_cols)
    if n_rows * n_cols < len(batch):
        raise UsageError(f"{len(batch)} images do not fit {rows} rows of {cols}. Leave out rows or cols.")
    tiles = [_to_pixels(image) for image in batch]
    tiles += [_to_black(tiles[0])] * (n_rows * n_cols - len(tiles))
    return np.vstack([np.hstack(tiles[row * n_cols : (row + 1) * n_cols]) for row in range(n_rows)])


def encode_figure(figure: Any) -> Summary.Image:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return _png_summary(png)


def encode_audio(samples: npt.ArrayLike, sample_rate: int) -> Summary.Audio:
    sample_rate = check_count("sample_rate", sample_rate)
    given = np.atleast_1d(np.squeeze(samples))
    if given.ndim != 1:
        raise UsageError(f"Audio must have one channel, shape [T], but has shape {np.shape(samples)}.")
    if not np.issubdtype(given.dtype, np.integer):
        given = np.round(np.clip(np.nan_to_num(given.astype(np.float64)), -1, 1) * 32767)
    wav = io.BytesIO()
    with wave.open(wav, "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(given), "NONE", ""))
        sound.writeframes(given.astype(np.int64).clip(-32768, 32767).astype(np.int16).tobytes())
    return Summary.Audio(
        sample_rate=sample_rate,
        num_channels=1,
        length_frames=len(given),
        encoded_audio_string=wav.getvalue(),
        content_type="audio/wav",
    )


def encode_histogram(values: npt.NDArray[np.float64], bins: int | npt.ArrayLike) -> HistogramProto:
    """Takes finite values only. Those beyond explicit edges count in the outermost buckets."""
    if not values.size:
        return HistogramProto()
    low, high = values.min(), values.max()
    if np.ndim(bins) == 0:
        # Weighing the two ends apart cannot overflow, and `unique` drops edges that rounding merged.
        shares = np.linspace(0, 1, check_count("bins", bins) + 1)
        edges = np.unique(low * (1 - shares) + high * shares) if low < high else np.array([low, high])
    else:
        edges = np.asarray(bins, dtype=np.float64)
        if edges.ndim != 1 or len(edges) < 2 or not np.all(np.diff(edges) > 0):
            raise UsageError(f"bins must be a count, or two or more rising edges, but is {bins!r}.")
    counts, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges)
    with np.errstate(over="ignore"):
        total, total_of_squares = values.sum(), np.square(values).sum()
    return HistogramProto(
        min=low,
        max=high,
        num=values.size,
        sum=total,
        sum_squares=total_of_squares,
        bucket_limit=edges[1:].tolist(),
        bucket=counts.tolist(),
    )


def _to_pixels(image: npt.ArrayLike) -> npt.NDArray[np.uint8]:
    """Returns [H, W, C] bytes. Integers are taken as 0..255, and anything else as 0..1."""
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS or not pixels.size:
        is_channel_first = pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS
        fix = " It looks channel-first: pass `np.moveaxis(image, 0, -1)`." if is_channel_first else ""
        raise UsageError(
            f"An image's layout must be [H, W] or [H, W, C] with 1, 3 or 4 channels, "
            f"but its shape is {np.shape(image)}.{fix}"
        )
    if not np.issubdtype(pixels.dtype, np.integer):
        pixels = np.round(np.clip(np.nan_to_num(pixels.astype(np.float32)), 0, 1) * 255)
    return np.clip(pixels, 0, 255).astype(np.uint8)


def _to_black(tile: npt.NDArray[np.uint8]) -> npt.NDArray[np.uint8]:
    black = np.zeros_like(tile)
    black[..., 3:] = 255  # Opaque, if there is an alpha channel.
    return black


def _png_summary(png: io.BytesIO) -> Summary.Image:
    with Image.open(png) as picture:
        return Summary.Image(
            height=picture.height,
            width=picture.width,
            colorspace=len(picture.getbands()),
            encoded_image_string=png.getvalue(),
        )
