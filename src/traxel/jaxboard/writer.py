"""The summary writer."""

import errno
import logging
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from tensorboard.compat.proto import tensor_pb2, types_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata

from traxel.errors import RunError, TraxelError, UsageError
from traxel.jaxboard import media
from traxel.jaxboard.event_file import EventFile, RemoteEventFile
from traxel.settings.checks import path_or_url
from traxel.settings.describe import describe
from traxel.urls import is_remote

logger = logging.getLogger(__name__)


class SummaryWriter:
    """Writes summaries to a new event file in `log_dir`.

    Where `step` is left out, the last one given is used again (0 at first).

    Args:
      log_dir: The folder, which is created if need be.
      enable: If false, nothing is written and no folder is made.
      start_step: For a resumed run: TensorBoard forgets what earlier files hold from this step on.
    """

    def __init__(self, log_dir: str | os.PathLike[str], enable: bool = True, *, start_step: int | None = None) -> None:
        self._step = 0
        self._is_closed = False
        self._file: EventFile | RemoteEventFile | None = None
        if enable:
            self._folder = path_or_url("log_dir", log_dir)
            try:
                self._file = (RemoteEventFile if is_remote(self._folder) else EventFile)(self._folder)
            except OSError as error:
                raise self._explain(error) from error
        if start_step is not None:
            self._write_event(Event(step=start_step, session_log=SessionLog(status=SessionLog.START)))

    def scalar(self, tag: str, value: npt.ArrayLike, step: int | None = None) -> None:
        if not isinstance(value, float):
            if np.size(value) != 1:
                raise UsageError(
                    f"Scalar {tag!r} must be one number, but has shape {np.shape(value)}. "
                    "Reduce it, or write a histogram."
                )
            value = float(np.asarray(value).item())
        self._write(Summary.Value(tag=tag, simple_value=value), step)

    def image(self, tag: str, image: npt.ArrayLike, step: int | None = None) -> None:
        """Writes [H, W] or [H, W, C] pixels with 1, 3 or 4 channels: integers in 0..255, floats in 0..1."""
        self._write(Summary.Value(tag=tag, image=media.encode_image(image)), step)

    def images(
        self,
        tag: str,
        images: npt.ArrayLike,
        step: int | None = None,
        rows: int | None = None,
        cols: int | None = None,
    ) -> None:
        """Writes a batch of images as one grid, a single row by default."""
        self.image(tag, media.tile_images(images, rows, cols), step)

    def video(
        self, tag: str, frames: Iterable[npt.ArrayLike], step: int | None = None, frames_per_second: float = 30
    ) -> None:
        """Writes a series of images as an animation, which plays in the Images tab."""
        self._write(Summary.Value(tag=tag, image=media.encode_video(frames, frames_per_second)), step)

    def plot(self, tag: str, mpl_plt: Any, step: int | None = None, close_plot: bool = True) -> None:
        """Writes a Matplotlib figure, or the current figure if given the `pyplot` module."""
        if not hasattr(mpl_plt, "savefig"):
            raise UsageError(f"Plot {tag!r} must be a Matplotlib figure or `pyplot`, but is {mpl_plt!r}.")
        figure = mpl_plt.gcf() if hasattr(mpl_plt, "gcf") else mpl_plt
        self._write(Summary.Value(tag=tag, image=media.encode_figure(figure)), step)
        if close_plot and figure.canvas.manager is not None:
            from matplotlib import pyplot

            pyplot.close(figure)

    def audio(self, tag: str, audiodata: npt.ArrayLike, step: int | None = None, sample_rate: int = 44100) -> None:
        """Writes one channel of sound: floats in -1..1, or integers in int16's range."""
        self._write(Summary.Value(tag=tag, audio=media.encode_audio(audiodata, sample_rate)), step)

    def histogram(
        self, tag: str, values: npt.ArrayLike, bins: int | npt.ArrayLike = 30, step: int | None = None
    ) -> None:
        """Writes the distribution of the finite values. `bins` is a count or the edges."""
        flat = np.asarray(values).astype(np.float64).ravel()
        finite = flat[np.isfinite(flat)]
        if n_dropped := flat.size - finite.size:
            logger.warning("Histogram %r: dropped %d non-finite values of %d.", tag, n_dropped, flat.size)
        self._write(Summary.Value(tag=tag, histo=media.encode_histogram(finite, bins)), step)

    def text(self, tag: str, textdata: Any, step: int | None = None, *, markdown: bool = True) -> None:
        """Writes a string, or a list or table of them. With `markdown=False` it shows exactly as given."""
        cells = np.asarray(textdata, dtype=object)
        if cells.ndim > 2:
            raise UsageError(f"Text {tag!r} must be a string, a list or a table, but has shape {cells.shape}.")
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING)
        for size in cells.shape:
            tensor.tensor_shape.dim.add(size=size)
        for cell in cells.flat:
            text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
            shown = text if markdown else textwrap.indent(text, "    ")
            tensor.string_val.append(shown.encode(errors="replace"))
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        self._write(Summary.Value(tag=tag, tensor=tensor, metadata=metadata), step)

    def hparams(self, values: Mapping[str, Any]) -> None:
        """Writes settings for the HParams tab, which shows them beside this folder's scalars."""
        from tensorboard.plugins.hparams import summary_v2

        # With an empty id, TensorBoard names the row after the folder and not by a hash.
        summary = summary_v2.hparams_pb(dict(_flatten_hparams(values)), trial_id="")
        self._write(summary.value[0], None)

    def flush(self) -> None:
        """Forces what was written onto the disk. Readers see each summary at once without it."""
        if self._file is not None and not self._is_closed:
            self._file.sync()

    def close(self) -> None:
        self._is_closed = True
        if self._file is not None:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, value: Summary.Value, step: int | None) -> None:
        if self._is_closed:
            raise UsageError(f"Cannot write {value.tag!r}: the SummaryWriter is closed. Open a new one.")
        if step is not None:
            self._step = int(step)
        self._write_event(Event(step=self._step, summary=Summary(value=[value])))

    def _write_event(self, event: Event) -> None:
        if self._file is not None:
            try:
                self._file.write(event)
            except OSError as error:
                raise self._explain(error) from error

    def _explain(self, error: OSError) -> TraxelError:
        message = f"Could not write summaries to {self._folder}: {error.strerror}."
        if self._file is None and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return UsageError(f"{message} Choose a writable folder.")
        return RunError(f"{message} What was saved before is whole: make room, then start again.")


def _flatten_hparams(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The HParams plugin takes only numbers, booleans and text."""
    for name, value in values.items():
        plain = describe(value)
        if isinstance(plain, dict) and plain:
            yield from _flatten_hparams(plain, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", plain if isinstance(plain, int | float) else str(plain)
