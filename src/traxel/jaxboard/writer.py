"""The summary writer."""

import contextlib
import errno
import os
import sys
import textwrap
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from tensorboard.compat.proto import summary_pb2, tensor_pb2, types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata

from traxel.errors import RunError, TraxelError, UsageError
from traxel.jaxboard import layouts, media, rewinding
from traxel.jaxboard.event_file import EventFile, open_event_file
from traxel.jaxboard.hparams import to_columns
from traxel.secrets import redact_text
from traxel.settings import checks


class _Default(int):
    """Tells an argument that was left out from the same number given."""


_DEFAULT_BINS = _Default(30)
_STEP_LIMIT = 2**63 - 1
_PLUGINS = {
    "simple_value": ("scalars", summary_pb2.DATA_CLASS_SCALAR),
    "image": ("images", summary_pb2.DATA_CLASS_BLOB_SEQUENCE),
    "audio": ("audio", summary_pb2.DATA_CLASS_BLOB_SEQUENCE),
    "histo": ("histograms", summary_pb2.DATA_CLASS_TENSOR),
}


class SummaryWriter:
    """Writes summaries to a new event file in `log_dir`.

    A step is a whole number. Where `step` is left out, the last one given is used again (0 at first).

    Args:
      log_dir: The folder, which is created if need be.
      enable: If false, nothing is written and no folder is made.
      start_step: For a resumed run: what earlier files hold from this step on is set aside, out of TensorBoard's sight.
    """

    def __init__(self, log_dir: str | os.PathLike[str], enable: bool = True, *, start_step: int | None = None) -> None:
        self._step = 0
        self._is_closed = False
        self._unwritten_descriptions: dict[str, str] = {}
        self._histogram_steps: dict[str, int] = {}
        self._histograms_with_gaps: set[str] = set()
        self._file: EventFile | None = None
        start_step = None if start_step is None else _check_step("start_step", start_step)
        if enable:
            self._folder = checks.path_or_url("log_dir", log_dir)
            with self._explaining_storage_errors():
                self._file = open_event_file(self._folder)
            self._release = weakref.finalize(self, self._file.release)
        if start_step is not None:
            self._rewind(start_step)
            self._write_event(rewinding.start_event(start_step))

    def scalar(self, tag: str, value: npt.ArrayLike, step: int | None = None) -> None:
        self._write(tag, step, lambda: {"simple_value": value if isinstance(value, float) else _one_number(value)})

    def image(self, tag: str, image: npt.ArrayLike, step: int | None = None) -> None:
        """Writes [H, W] or [H, W, C] pixels with 1, 3 or 4 channels: integers in 0..255, floats in 0..1."""
        self._write(tag, step, lambda: {"image": media.encode_image(image)})

    def images(
        self,
        tag: str,
        images: npt.ArrayLike,
        step: int | None = None,
        rows: int | None = None,
        cols: int | None = None,
    ) -> None:
        """Writes a batch of images as one grid, a single row by default."""
        self._write(tag, step, lambda: {"image": media.encode_image(media.tile_images(images, rows, cols))})

    def video(
        self, tag: str, frames: Iterable[npt.ArrayLike], step: int | None = None, frames_per_second: float = 30
    ) -> None:
        """Writes a series of images as an animation, which plays in the Images tab."""
        self._write(tag, step, lambda: {"image": media.encode_video(frames, frames_per_second)})

    def plot(self, tag: str, mpl_plt: Any, step: int | None = None, close_plot: bool = True) -> None:
        """Writes a Matplotlib figure, or the current figure if given the `pyplot` module."""
        if not hasattr(mpl_plt, "savefig"):
            raise UsageError(f"Plot {tag!r} must be a Matplotlib figure or `pyplot`, but is {mpl_plt!r}.")
        figure = mpl_plt.gcf() if hasattr(mpl_plt, "gcf") else mpl_plt
        self._write(tag, step, lambda: {"image": media.encode_figure(figure)})
        if close_plot and figure.canvas.manager is not None:
            from matplotlib import pyplot

            pyplot.close(figure)

    def audio(self, tag: str, audiodata: npt.ArrayLike, step: int | None = None, sample_rate: int = 44100) -> None:
        """Writes one channel of sound: floats in -1..1, or integers in int16's range."""
        self._write(tag, step, lambda: {"audio": media.encode_audio(audiodata, sample_rate)})

    def histogram(
        self, tag: str, values: npt.ArrayLike, bins: int | npt.ArrayLike = _DEFAULT_BINS, step: int | None = None
    ) -> None:
        """Writes the distribution of the finite values. `bins` is a count or the edges.

        From the first time that any is not finite, the scalar `<tag>/non_finite_share` says how many.
        """
        with naming(tag):
            if step is None and bins is not _DEFAULT_BINS and self._histogram_steps.get(tag) == self._step:
                raise UsageError(
                    f"It has a histogram at step {self._step} already, and the third argument is `bins`. "
                    "Give the step as `step=`."
                )
            flat = media.as_numbers(values).astype(np.float64).ravel()
        finite = flat[np.isfinite(flat)]
        step = self._write(tag, step, lambda: {"histo": media.encode_histogram(finite, bins)})
        self._histogram_steps[tag] = step
        if finite.size < flat.size or tag in self._histograms_with_gaps:
            self._histograms_with_gaps.add(tag)
            self.scalar(f"{tag}/non_finite_share", (flat.size - finite.size) / max(flat.size, 1), step)

    def text(self, tag: str, textdata: Any, step: int | None = None, *, markdown: bool = True) -> None:
        """Writes a string, or a list or table of them. With `markdown=False` it shows exactly as given."""
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        self._write(tag, step, lambda: {"tensor": _encode_text(textdata, markdown), "metadata": metadata})

    def hparams(self, values: Mapping[str, Any]) -> None:
        """Writes settings for the HParams tab, which shows them beside this folder's scalars.

        They take the place of any that the folder had. Each number inside a value gets a column too.
        """
        from tensorboard.plugins.hparams import summary_v2

        if not isinstance(values, Mapping):
            raise UsageError(f"hparams takes a dict, but got a {type(values).__name__}.")
        self._require_open("hparams")
        # With an empty id, TensorBoard names the row after the folder and not by a hash.
        self._write_event(Event(summary=summary_v2.hparams_pb(to_columns(values), trial_id="")))
        self._replace_hparams()

    def describe(self, tag: str, description: str) -> None:
        """Gives a tag the Markdown that TensorBoard shows beside it. Call it before the tag is first written."""
        self._unwritten_descriptions[checks.text("The tag", tag)] = checks.text("The description", description)

    def layout(self, categories: layouts.Layout) -> None:
        """Writes the charts of the Custom Scalars tab, as {category: {chart: [tag, pattern or `Band`, ...]}}."""
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[layouts.encode_layout(categories)])
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=layouts.PLUGIN))
        self._write(layouts.TAG, None, lambda: {"tensor": tensor, "metadata": metadata})

    def flush(self) -> None:
        """Forces what was written onto the disk, or up to the URL."""
        if self._file is not None:
            self._file.sync()

    def close(self) -> None:
        was_open, self._is_closed = not self._is_closed, True
        if self._file is not None and was_open:
            # An error that is on its way says more, and most likely has the same cause.
            is_failing = sys.exception() is not None
            self._release.detach()
            try:
                self._file.release()
            except OSError as error:
                if not is_failing:
                    raise self._explain(error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, tag: str, step: int | None, encode: Callable[[], dict[str, Any]]) -> int:
        """Returns the step, which is remembered only once the summary is written."""
        if not isinstance(tag, str) or not tag:
            raise UsageError(f"A summary's first argument is its tag, which must be text, but is {tag!r}.")
        self._require_open(tag)
        try:
            step = self._step if step is None else _check_step("The step", step)
            event = Event(step=step)
            value = event.summary.value.add(tag=tag.encode(errors="replace"), **encode())
        except UsageError as error:
            raise _about(tag, error) from error
        if tag in self._unwritten_descriptions:
            _add_description(value, self._unwritten_descriptions.pop(tag))
        self._write_event(event)
        self._step = step
        return step

    def _write_event(self, event: Event) -> None:
        if self._file is not None:
            try:
                self._file.write(event)
            except OSError as error:
                raise self._explain(error) from error

    def _rewind(self, step: int) -> None:
        if self._file is not None:
            with self._explaining_storage_errors():
                rewinding.rewind(self._file, step)

    def _replace_hparams(self) -> None:
        self._rewind(_STEP_LIMIT)

    def _require_open(self, tag: str) -> None:
        if self._is_closed:
            raise UsageError(f"Cannot write {tag!r}: the SummaryWriter is closed. Open a new one.")

    @contextlib.contextmanager
    def _explaining_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._explain(error) from error

    def _explain(self, error: OSError) -> TraxelError:
        message = redact_text(f"Could not write summaries to {self._folder}: {error.strerror}.")
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return RunError(f"{message} What was saved before is whole: make room, then start again.")
        if self._file is None:
            return UsageError(f"{message} Choose a writable folder.")
        return RunError(f"{message} Check that the folder is there and writable, then start again.")


@contextlib.contextmanager
def naming(tag: str) -> Iterator[None]:
    """Adds the tag to an error about its value."""
    try:
        yield
    except UsageError as error:
        raise _about(tag, error) from error


def _about(tag: str, error: UsageError) -> UsageError:
    return UsageError(f"Cannot write {tag!r}. {error}")


def _add_description(value: summary_pb2.Summary.Value, description: str) -> None:
    """TensorBoard reads a tag's first metadata alone. Its default loader keeps only that which names a data class."""
    value.metadata.summary_description = description.encode(errors="replace")
    if (kind := value.WhichOneof("value")) in _PLUGINS:
        value.metadata.plugin_data.plugin_name, value.metadata.data_class = _PLUGINS[kind]


def _check_step(name: str, step: Any) -> int:
    try:
        number = step if type(step) is int else media.as_numbers(step).item()
    except ValueError as error:
        raise UsageError(f"{name} must be a whole number, but is {step!r}.") from error
    if not abs(number) < _STEP_LIMIT or number != int(number):
        raise UsageError(f"{name} must be a whole number that fits 64 bits, but is {step!r}. Count in a finer unit.")
    return int(number)


def _one_number(value: Any) -> float:
    array = media.as_numbers(value)
    if array.size != 1:
        raise UsageError(
            f"A scalar must be one number, but it has shape {array.shape}. Reduce it, or write a histogram."
        )
    return float(array.item())


def _encode_text(textdata: Any, markdown: bool) -> tensor_pb2.TensorProto:
    cells = media.as_array(textdata, object)
    if cells.ndim > 2:
        raise UsageError(f"Text must be a string, a list or a table, but it has shape {cells.shape}.")
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING)
    for size in cells.shape:
        tensor.tensor_shape.dim.add(size=size)
    for cell in cells.flat:
        text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
        shown = text if markdown else textwrap.indent(text, "    ")
        tensor.string_val.append(shown.encode(errors="replace"))
    return tensor
