"""Encodes arrays as the pictures, sounds and histograms that summaries hold."""

import decimal
import io
import math
import numbers
import reprlib
import wave
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from traxel.errors import UsageError, summarize
from traxel.jaxboard.animation import Gif
from traxel.settings.checks import check_count, check_positive, optional

_CHANNEL_COUNTS = (1, 3, 4)
_MAX_BINS = 100_000


def as_array(value: Any, dtype: type | None = None) -> npt.NDArray[Any]:
    try:
        return np.asarray(value, dtype)
    except Exception as error:  # Each array library has its own.
        if "Tracer" in type(error).__name__:
            raise UsageError("It is traced, and has no value yet. Return it from the compiled function.") from error
        raise UsageError(f"It makes no array ({summarize(error)}).") from error


def as_numbers(value: Any) -> npt.NDArray[Any]:
    """Returns an array of booleans, integers or real floats."""
    array = as_array(value)
    if array.dtype.kind == "O" and all(isinstance(item, numbers.Real | decimal.Decimal) for item in array.flat):
        return array.astype(np.float64)
    if not np.can_cast(array.dtype, np.longdouble):
        given = array.dtype if isinstance(value, np.ndarray) else reprlib.repr(value)
        raise UsageError(f"It must hold real numbers, but holds {given}.")
    return array


def encode_image(image: npt.ArrayLike) -> Summary.Image:
    pixels = _to_pixels(image)
    png = io.BytesIO()
    Image.fromarray(pixels if pixels.shape[2] == 4 else to_rgb(pixels)).save(png, format="PNG")
    return _png_summary(png)


def encode_video(frames: Iterable[npt.ArrayLike], frames_per_second: float) -> Summary.Image:
    gif = Gif(check_positive("frames_per_second", frames_per_second))
    if not isinstance(frames, Iterable):
        raise UsageError(f"A video must be a series of images, but is {reprlib.repr(frames)}.")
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
    batch = as_numbers(images)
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
    given = np.atleast_1d(as_numbers(samples).squeeze())
    if given.ndim != 1:
        raise UsageError(f"Audio must have one channel, shape [T], but has shape {np.shape(samples)}.")
    given = _scaled(given, 32767, "Audio must be floats in -1..1, or integers in int16's range")
    wav = io.BytesIO()
    with wave.open(wav, "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(given), "NONE", ""))
        sound.writeframes(given.clip(-32768, 32767).astype(np.int16).tobytes())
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
    low, high, bins = values.min(), values.max(), as_numbers(bins)
    if bins.ndim == 0:
        if not 1 <= bins <= _MAX_BINS:
            raise UsageError(f"bins must be from 1 to {_MAX_BINS:,}, but is {bins}. Give a step as `step=`.")
        # Weighing the two ends apart cannot overflow, and `unique` drops edges that rounding merged.
        shares = np.linspace(0, 1, check_count("bins", bins.item()) + 1)
        edges = np.unique(low * (1 - shares) + high * shares) if low < high else np.array([low, high])
    else:
        edges = bins.astype(np.float64)
        if edges.ndim != 1 or len(edges) < 2 or not np.all(np.diff(edges) > 0):
            raise UsageError(f"bins must be a count, or two or more rising edges, but is {bins}.")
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
    pixels = as_numbers(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS or not pixels.size:
        is_channel_first = pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS
        fix = " It looks channel-first: pass `np.moveaxis(image, 0, -1)`." if is_channel_first else ""
        raise UsageError(
            f"An image's layout must be [H, W] or [H, W, C] with 1, 3 or 4 channels, "
            f"but its shape is {np.shape(image)}.{fix}"
        )
    if pixels.dtype == np.uint8:
        return pixels
    return _scaled(pixels, 255, "An image must be floats in 0..1, or integers in 0..255").clip(0, 255).astype(np.uint8)


def _scaled(array: npt.NDArray[Any], full_scale: int, rule: str) -> npt.NDArray[np.float64]:
    """Takes floats from a scale of 1 to that of integers. Overshoot is left to be clipped; another scale is refused."""
    values, is_integer = np.nan_to_num(array.astype(np.float64)), np.issubdtype(array.dtype, np.integer)
    # Zeros are on every scale, and most of a dark image.
    if 2 * np.count_nonzero(abs(values) > 2 * (full_scale if is_integer else 1)) > np.count_nonzero(values):
        raise UsageError(
            f"{rule}, but this is {array.dtype} from {values.min():g} to {values.max():g}, and most of it would be "
            "clipped. Scale it, or change its type."
        )
    return values if is_integer else np.round(values.clip(-1, 1) * full_scale)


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
