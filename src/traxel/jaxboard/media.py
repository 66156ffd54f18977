"""Encodes arrays as the pictures, sounds, distributions and text that summaries hold.

Each `check_` function looks only at shapes and types, so that it can run before a device array has its values.
"""

import decimal
import io
import math
import numbers
import reprlib
import textwrap
import wave
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.pr_curve import metadata as pr_curve_metadata

from traxel.errors import UsageError, summarize
from traxel.jaxboard.animation import Gif
from traxel.settings.checks import check_count, check_positive, optional

_CHANNEL_COUNTS = (1, 3, 4)
_MAX_BINS = 100_000


class Histogram(NamedTuple):
    """The distribution of the finite values, and the share of the others."""

    finite: HistogramProto
    non_finite_share: float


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


def one_number(value: Any) -> float:
    if isinstance(value, float):
        return value
    array = as_numbers(value)
    if array.size != 1:
        raise UsageError(
            f"A scalar must be one number, but it has shape {array.shape}. Reduce it, or write a histogram."
        )
    return float(array.item())


def check_image(image: npt.ArrayLike) -> npt.NDArray[Any]:
    """Returns it as [H, W, C]."""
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
    return pixels


def encode_image(image: npt.ArrayLike) -> Summary.Image:
    pixels = _to_pixels(image)
    png = io.BytesIO()
    Image.fromarray(pixels if pixels.shape[2] == 4 else to_rgb(pixels)).save(png, format="PNG")
    return _png_summary(png)


def check_video(frames: npt.NDArray[Any], frames_per_second: float) -> None:
    check_positive("frames_per_second", frames_per_second)
    if not frames.ndim or not len(frames):
        raise UsageError(f"A video must be a series of one or more images, but has shape {frames.shape}.")
    check_image(frames[0])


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


def check_images(images: npt.ArrayLike, rows: int | None, cols: int | None) -> tuple[int, int]:
    """Returns the rows and columns of their grid."""
    batch = as_numbers(images)
    if batch.ndim not in (3, 4) or not len(batch):
        raise UsageError(f"Images must have shape [N, H, W] or [N, H, W, C], but have {batch.shape}.")
    rows, cols = optional(check_count)("rows", rows), optional(check_count)("cols", cols)
    n_cols = cols or math.ceil(len(batch) / (rows or 1))
    n_rows = rows or math.ceil(len(batch) / n_cols)
    if n_rows * n_cols < len(batch):
        raise UsageError(f"{len(batch)} images do not fit {rows} rows of {cols}. Leave out rows or cols.")
    check_image(batch[0])
    return n_rows, n_cols


def tile_images(images: npt.ArrayLike, rows: int | None, cols: int | None) -> npt.NDArray[np.uint8]:
    """Lays [N, H, W] or [N, H, W, C] out row by row. Spare cells are black; no image is dropped."""
    n_rows, n_cols = check_images(batch := as_numbers(images), rows, cols)
    tiles = [_to_pixels(image) for image in batch]
    tiles += [_to_black(tiles[0])] * (n_rows * n_cols - len(tiles))
    return np.vstack([np.hstack(tiles[row * n_cols : (row + 1) * n_cols]) for row in range(n_rows)])


def encode_figure(figure: Any) -> Summary.Image:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return _png_summary(png)


def check_audio(samples: npt.ArrayLike, sample_rate: int) -> tuple[npt.NDArray[Any], int]:
    given = np.atleast_1d(as_numbers(samples).squeeze())
    if given.ndim != 1:
        raise UsageError(f"Audio must have one channel, shape [T], but has shape {np.shape(samples)}.")
    return given, check_count("sample_rate", sample_rate)


def encode_audio(samples: npt.ArrayLike, sample_rate: int) -> Summary.Audio:
    given, sample_rate = check_audio(samples, sample_rate)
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


def check_bins(bins: int | npt.ArrayLike) -> int | npt.NDArray[np.float64]:
    """Returns a count, or a copy of the edges."""
    bins = as_numbers(bins)
    if bins.ndim == 0:
        if not 1 <= bins <= _MAX_BINS:
            raise UsageError(f"bins must be from 1 to {_MAX_BINS:,}, but is {bins}. Give a step as `step=`.")
        return check_count("bins", bins.item())
    edges = bins.astype(np.float64)
    if edges.ndim != 1 or len(edges) < 2 or not np.all(np.diff(edges) > 0):
        raise UsageError(f"bins must be a count, or two or more rising edges, but is {bins}.")
    return edges


def to_histogram(values: npt.ArrayLike, bins: int | npt.ArrayLike) -> Histogram:
    flat = as_numbers(values).astype(np.float64).ravel()
    finite = flat[np.isfinite(flat)]
    return Histogram(encode_histogram(finite, bins), (flat.size - finite.size) / max(flat.size, 1))


def encode_histogram(values: npt.NDArray[np.float64], bins: int | npt.ArrayLike) -> HistogramProto:
    """Takes finite values only. Those beyond explicit edges count in the outermost buckets."""
    if not values.size:
        return HistogramProto()
    low, high, edges = values.min(), values.max(), check_bins(bins)
    if isinstance(edges, int):
        # Weighing the two ends apart cannot overflow, and `unique` drops edges that rounding merged.
        shares = np.linspace(0, 1, edges + 1)
        edges = np.unique(low * (1 - shares) + high * shares) if low < high else np.array([low, high])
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


def check_pr_curve(labels: npt.ArrayLike, predictions: npt.ArrayLike, weights: npt.ArrayLike) -> list[npt.NDArray[Any]]:
    labels, predictions, weights = as_numbers(labels), as_numbers(predictions), as_numbers(weights)
    if labels.shape != predictions.shape or weights.shape not in ((), labels.shape) or not labels.size:
        shapes = ", ".join(str(array.shape) for array in (labels, predictions, weights) if array.ndim)
        raise UsageError(
            f"Labels, predictions and any weights must have one shape, not empty, but have {shapes}. "
            "For class c of many, give `labels == c` and `probabilities[:, c]`."
        )
    return [labels, predictions, np.broadcast_to(weights, labels.shape)]


def encode_pr_curve(
    labels: npt.ArrayLike, predictions: npt.ArrayLike, weights: npt.ArrayLike, n_thresholds: int
) -> Summary.Value:
    """At each of evenly spaced thresholds from 0 to 1, a prediction that is at least as high counts as positive."""
    truth, scores, weights = (each.astype(np.float64).ravel() for each in check_pr_curve(labels, predictions, weights))
    if not np.all((truth == 0) | (truth == 1)):
        raise UsageError("Labels must be booleans, or 0 and 1. For class c of many, give `labels == c`.")
    if not 0 <= scores.min() <= scores.max() <= 1:
        raise UsageError(
            f"Predictions must be probabilities, but run from {scores.min():g} to {scores.max():g}. "
            "Take the sigmoid or softmax of logits."
        )
    if not 0 <= weights.min() <= weights.max() < np.inf:
        raise UsageError(f"Weights must be finite and 0 or more, but run from {weights.min():g} to {weights.max():g}.")
    thresholds = np.arange(n_thresholds) / (n_thresholds - 1)
    highest_reached = np.searchsorted(thresholds, scores, side="right") - 1
    true_positives, false_positives = (
        np.bincount(highest_reached, weights * (truth == label), n_thresholds)[::-1].cumsum()[::-1] for label in (1, 0)
    )
    predicted, actual = true_positives + false_positives, true_positives[0]
    # Where a ratio is undefined it is 1, as in scikit-learn.
    precision = np.divide(true_positives, predicted, out=np.ones(n_thresholds), where=predicted > 0)
    recall = true_positives / actual if actual else np.ones(n_thresholds)
    negatives = false_positives[0] - false_positives, actual - true_positives
    rows = np.array([true_positives, false_positives, *negatives, precision, recall], "<f4")
    metadata = pr_curve_metadata.create_summary_metadata("", "", n_thresholds)
    return Summary.Value(
        tensor=_tensor(types_pb2.DT_FLOAT, rows.shape, tensor_content=rows.tobytes()), metadata=metadata
    )


def encode_text(textdata: Any, markdown: bool) -> Summary.Value:
    cells = as_array(textdata, object)
    if cells.ndim > 2:
        raise UsageError(f"Text must be a string, a list or a table, but it has shape {cells.shape}.")
    texts = (to_text(cell) if markdown else textwrap.indent(to_text(cell), "    ") for cell in cells.flat)
    return string_summary("text", [text.encode(errors="replace") for text in texts], cells.shape)


def to_text(cell: Any) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def string_summary(plugin: str, strings: list[bytes], shape: tuple[int, ...] = ()) -> Summary.Value:
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin))
    return Summary.Value(tensor=_tensor(types_pb2.DT_STRING, shape, string_val=strings), metadata=metadata)


def _tensor(dtype: int, shape: tuple[int, ...], **content: Any) -> TensorProto:
    tensor = TensorProto(dtype=dtype, **content)
    for size in shape:
        tensor.tensor_shape.dim.add(size=size)
    return tensor


def _to_pixels(image: npt.ArrayLike) -> npt.NDArray[np.uint8]:
    """Returns [H, W, C] bytes. Integers are taken as 0..255, and anything else as 0..1."""
    pixels = check_image(image)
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
