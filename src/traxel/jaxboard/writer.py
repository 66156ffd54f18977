"""The summary writer."""

import contextlib
import errno
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from tensorboard.compat.proto import summary_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from traxel.errors import RunError, TraxelError, UsageError
from traxel.jaxboard import layouts, media, projector, rewinding, trees
from traxel.jaxboard.backlog import Backlog
from traxel.jaxboard.dispatch import STEP_LIMIT, Call, Dispatcher, check_step, naming
from traxel.jaxboard.event_file import EventFile, open_event_file
from traxel.jaxboard.hparams import to_columns
from traxel.jaxboard.records import frame, framed, scalar_payload
from traxel.secrets import redact_text
from traxel.settings import checks
from traxel.settings.documentation import documented_methods
from traxel.urls import is_remote

Step = npt.ArrayLike | None

_ARGUMENTS = """
Args:
  tag: The summary's name in TensorBoard. Slashes group tags.
  step (int | array | None): Its place on the x axis, a whole number. None repeats the last one given, or 0 at first.
  every: Writes only at steps that are multiples of this.
  wall_time: Seconds since 1970, for a point that was measured earlier. None means the time of writing.
  prefix: The first part of every tag.
  bins (int | array): The number of bins, up to 100,000, or their edges.
"""


class _Default(int):
    """Tells an argument that was left out from the same number given."""


_DEFAULT_BINS = _Default(30)
_NUMBERS = {float, int, np.float32, np.float64}
_MAX_THRESHOLDS = 100_000
_NON_FINITE_SHARE = "The share of the histogram's values that are NaN or infinite, and which it leaves out."
_PLUGINS = {
    "simple_value": ("scalars", summary_pb2.DATA_CLASS_SCALAR),
    "image": ("images", summary_pb2.DATA_CLASS_BLOB_SEQUENCE),
    "audio": ("audio", summary_pb2.DATA_CLASS_BLOB_SEQUENCE),
    "histo": ("histograms", summary_pb2.DATA_CLASS_TENSOR),
}
_check_wall_time = checks.optional(checks.number(0))


@documented_methods(_ARGUMENTS)
class SummaryWriter:
    """Writes TensorBoard summaries to a new event file.

    Calls do not normally wait for a JAX array, and all that take arrays work inside `jit` and `scan`, given a step.

    Args:
      log_dir: The folder or URL, which is created if need be.
      enable: If false, nothing is written and no folder is made.
      start_step: For a resumed run: what earlier files hold from this step on is set aside, out of TensorBoard's sight.
    """

    def __init__(self, log_dir: str | os.PathLike[str], enable: bool = True, *, start_step: int | None = None) -> None:
        self._dispatcher = Dispatcher(enable)
        self._unwritten_descriptions: dict[str, str] = {}
        self._histogram_steps: dict[str, object] = {}
        self._histograms_with_gaps: set[str] = set()
        self._file: EventFile | None = None
        self._projector: projector.Projector | None = None
        start_step = None if start_step is None else check_step("start_step", start_step)
        if enable:
            self._folder = checks.path_or_url("log_dir", log_dir)
            with self._explaining_storage_errors():
                self._file = open_event_file(self._folder)
            self._projector = None if is_remote(self._folder) else projector.Projector(self._file.folder)
            self._release = weakref.finalize(self, _release, self._file, self._dispatcher.backlog)
        if start_step is not None:
            self._rewind(start_step)
            self._rewind_embeddings(start_step)
            self._write_event(rewinding.start_event(start_step))

    def scalar(
        self, tag: str, value: npt.ArrayLike, step: Step = None, *, every: int = 1, wall_time: float | None = None
    ) -> None:
        """Writes one point of a curve.

        Args:
          value (float | array): One number of any type, which is stored as float32.
        """
        if type(value) in _NUMBERS and type(tag) is str and tag and self._is_plain(step, every, wall_time):
            self._write_numbers({tag: value}, step)
        else:
            self._write({_check_tag(tag): [value]}, media.one_number, media.one_number, step, every, wall_time)

    def scalars(
        self, values: Any, step: Step = None, *, prefix: str = "", every: int = 1, wall_time: float | None = None
    ) -> None:
        """Writes a point for each number in a dict. Its tag is the prefix and its keys, joined by slashes.

        Args:
          values (pytree): A dict of numbers, or any other pytree of them.
        """
        if not self._is_closed and self._dispatcher.skips(step, every):
            return
        leaves = trees.tagged_leaves(values, prefix)
        if _NUMBERS.issuperset(map(type, leaves.values())) and self._is_plain(step, every, wall_time):
            self._write_numbers(leaves, step)
        else:
            self._write(_alone(leaves), media.one_number, media.one_number, step, every, wall_time)

    def image(
        self, tag: str, image: npt.ArrayLike, step: Step = None, *, every: int = 1, wall_time: float | None = None
    ) -> None:
        """Writes an image.

        Args:
          image (array): [H, W] or [H, W, C] with 1, 3 or 4 channels: integers from 0 to 255, or floats from 0 to 1.
        """

        def encode(image: Any) -> Summary.Value:
            return Summary.Value(image=media.encode_image(image))

        self._write({_check_tag(tag): [image]}, encode, media.check_image, step, every, wall_time)

    def images(
        self,
        tag: str,
        images: npt.ArrayLike,
        step: Step = None,
        rows: int | None = None,
        cols: int | None = None,
        *,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes a batch of images as one grid, which is a single row by default.

        Args:
          images (array): The images, each as `image` takes it.
          rows: The grid's height, in images.
          cols: The grid's width, in images.
        """

        def encode(images: Any) -> Summary.Value:
            return Summary.Value(image=media.encode_image(media.tile_images(images, rows, cols)))

        check = functools.partial(media.check_images, rows=rows, cols=cols)
        self._write({_check_tag(tag): [images]}, encode, check, step, every, wall_time)

    def video(
        self,
        tag: str,
        frames: Iterable[npt.ArrayLike],
        step: Step = None,
        frames_per_second: float = 30,
        *,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes an animation, which plays in the Images tab.

        Args:
          frames (array): The images in order, each as `image` takes it.
          frames_per_second: How fast it plays.
        """

        def encode(frames: Any) -> Summary.Value:
            return Summary.Value(image=media.encode_video(frames, frames_per_second))

        check = functools.partial(media.check_video, frames_per_second=frames_per_second)
        self._write({_check_tag(tag): [frames]}, encode, check, step, every, wall_time)

    def plot(
        self,
        tag: str,
        mpl_plt: Any,
        step: Step = None,
        close_plot: bool = True,
        *,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes a Matplotlib figure as an image.

        Args:
          mpl_plt (Figure | module): The figure, or the `pyplot` module for its current one.
          close_plot: Whether to close the figure afterwards.
        """
        if not hasattr(mpl_plt, "savefig"):
            raise UsageError(f"Plot {tag!r} must be a Matplotlib figure or `pyplot`, but is {mpl_plt!r}.")
        figure = mpl_plt.gcf() if hasattr(mpl_plt, "gcf") else mpl_plt
        self._write_made(tag, lambda: Summary.Value(image=media.encode_figure(figure)), step, every, wall_time)
        if close_plot and figure.canvas.manager is not None:
            from matplotlib import pyplot

            pyplot.close(figure)

    def audio(
        self,
        tag: str,
        audiodata: npt.ArrayLike,
        step: Step = None,
        sample_rate: int = 44100,
        *,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes a sound.

        Args:
          audiodata (array): One channel: floats from -1 to 1, or integers in int16's range.
          sample_rate: Samples a second.
        """

        def encode(samples: Any) -> Summary.Value:
            return Summary.Value(audio=media.encode_audio(samples, sample_rate))

        check = functools.partial(media.check_audio, sample_rate=sample_rate)
        self._write({_check_tag(tag): [audiodata]}, encode, check, step, every, wall_time)

    def histogram(
        self,
        tag: str,
        values: npt.ArrayLike,
        bins: int | npt.ArrayLike = _DEFAULT_BINS,
        step: Step = None,
        *,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes the distribution of an array's finite values.

        From the first time that any is not finite, the scalar `<tag>/non_finite_share` says how many.

        Args:
          values (array): Numbers of any shape.
        """
        with naming(_check_tag(tag)):
            if step is None and bins is not _DEFAULT_BINS and self._histogram_steps.get(tag) == self._dispatcher.step:
                raise UsageError(
                    f"It has a histogram at step {self._dispatcher.step} already, and the third argument is `bins`. "
                    "Give the step as `step=`."
                )
            if trees.is_traced(bins):
                raise UsageError("`bins` is traced, and it is the third argument. Give the step as `step=`.")
            encode = functools.partial(media.to_histogram, bins=media.check_bins(bins))
        self._write({tag: [values]}, encode, media.as_numbers, step, every, wall_time)
        self._histogram_steps[tag] = self._dispatcher.step

    def histograms(
        self,
        tree: Any,
        step: Step = None,
        *,
        prefix: str = "",
        bins: int | npt.ArrayLike = 30,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes a histogram of each array in a pytree. Its tag is the prefix and its keys, joined by slashes.

        Args:
          tree (pytree): Arrays, such as a model or its gradients.
        """
        if self._is_closed or not self._dispatcher.skips(step, every):
            encode = functools.partial(media.to_histogram, bins=media.check_bins(bins))
            self._write(_alone(trees.tagged_arrays(tree, prefix)), encode, media.as_numbers, step, every, wall_time)

    def pr_curve(
        self,
        tag: str,
        labels: npt.ArrayLike,
        predictions: npt.ArrayLike,
        step: Step = None,
        *,
        weights: npt.ArrayLike | None = None,
        n_thresholds: int = 201,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes a precision-recall curve.

        Args:
          labels (array): The truth, as 0 or 1.
          predictions (array): The predicted probabilities of 1.
          weights (array): What each example counts.
          n_thresholds: How many evenly spaced thresholds there are, from 2 to 100,000.
        """
        with naming(_check_tag(tag)):
            if checks.whole_number(2)("n_thresholds", n_thresholds) > _MAX_THRESHOLDS:
                raise UsageError(f"n_thresholds must be {_MAX_THRESHOLDS:,} at most, but is {n_thresholds}.")
        arguments = [labels, predictions, 1 if weights is None else weights]
        encode = functools.partial(media.encode_pr_curve, n_thresholds=int(n_thresholds))
        self._write({tag: arguments}, encode, media.check_pr_curve, step, every, wall_time)

    def embedding(
        self,
        tag: str,
        vectors: npt.ArrayLike,
        step: Step = None,
        *,
        labels: Any = None,
        images: npt.ArrayLike | None = None,
        every: int = 1,
    ) -> None:
        """Writes points for the Projector tab.

        Args:
          vectors (array): Finite numbers as [N, D], with N up to 100,000 and D of 2 or more.
          labels (list | dict | None): N labels, or a dict of such columns.
          images (array): N thumbnails, which are padded to squares. Their square grid may be 8,192 pixels wide.
        """
        with naming(_check_tag(tag)):
            if self._file is not None and self._projector is None:
                raise UsageError(
                    "TensorBoard's Projector reads only local folders, and this writer's is a URL. "
                    "Write embeddings with a SummaryWriter of their own, in a local folder."
                )
            columns, others = projector.split_arguments(labels, images)
        self._write({tag: [vectors, *others]}, columns.encode, columns.check, step, every)

    def text(
        self,
        tag: str,
        textdata: Any,
        step: Step = None,
        *,
        markdown: bool = True,
        every: int = 1,
        wall_time: float | None = None,
    ) -> None:
        """Writes text for the Text tab.

        Args:
          textdata (str | list): A string, or a list or table of them.
          markdown: Whether it is read as Markdown. False shows it exactly as given.
        """
        self._write_made(tag, lambda: media.encode_text(textdata, markdown), step, every, wall_time)

    def hparams(self, values: Mapping[str, Any], metrics: Any = None, step: Step = None) -> None:
        """Writes hyperparameters for the HParams tab, which shows them beside the last value of this folder's scalars.

        Args:
          values: The settings by name, which replace any that the folder had. Each number inside a value gets a column
            too.
          metrics (pytree | None): Final results, which are written as by `scalars`.
        """
        from tensorboard.plugins.hparams import summary_v2

        if not isinstance(values, Mapping):
            raise UsageError(f"hparams takes a dict, but got a {type(values).__name__}.")
        if metrics is None and step is not None:
            raise UsageError("The step of hparams is that of its metrics. Give those too, or no step.")
        self._require_open("hparams")
        # With an empty id, TensorBoard names the row after the folder and not by a hash.
        summary = summary_v2.hparams_pb(to_columns(values), trial_id="")
        # No experiment summary names the metrics, since TensorBoard would show only that run's columns for all.
        if metrics is not None:
            self.scalars(metrics, step)
        self._write_event(Event(summary=summary))
        self._replace_hparams()

    def describe(self, tag: str, description: str) -> None:
        """Gives a tag a description, which TensorBoard shows beside it. Call it before the tag is first written.

        Args:
          description: The text, in Markdown.
        """
        self._unwritten_descriptions[checks.text("The tag", tag)] = checks.text("The description", description)

    def layout(self, categories: layouts.Layout) -> None:
        """Writes the charts of the Custom Scalars tab.

        Args:
          categories (dict): `{category: {chart: [curve, ...]}}`, where a curve is a tag, a compiled pattern of tags or
            a `Band`.
        """
        summary = media.string_summary(layouts.PLUGIN, [layouts.encode_layout(categories)])
        self._write_made(layouts.TAG, lambda: summary, None)

    def flush(self) -> None:
        """Waits for arrays that are still on their device, and forces all onto the disk, or up to the URL."""
        self._wait()
        if self._file is not None:
            self._file.sync()
        self._dispatcher.backlog.raise_error()

    def close(self) -> None:
        """Flushes and closes the file."""
        if self._is_closed:
            return
        # An error that is on its way says more, and most likely has the same cause.
        with contextlib.suppress(Exception) if sys.exception() else contextlib.nullcontext():
            try:
                self._wait()
            finally:
                self._dispatcher.is_closed = True
                if self._file is not None:
                    self._release.detach()
                    with self._explaining_storage_errors():
                        _release(self._file, self._dispatcher.backlog)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _is_closed(self) -> bool:
        return self._dispatcher.is_closed

    def _wait(self) -> None:
        with self._file.unlocked() if self._file is not None else contextlib.nullcontext():
            self._dispatcher.wait()

    def _is_plain(self, step: Step, every: int, wall_time: float | None) -> bool:
        """Whether numbers can go straight to the file, at less than half the cost."""
        dispatcher = self._dispatcher
        return (
            type(step) is int
            and abs(step) < STEP_LIMIT
            and every == 1
            and wall_time is None
            and not (dispatcher.is_closed or dispatcher.backlog.tags or dispatcher.backlog.error)
        )

    def _write_numbers(self, values: Mapping[str, Any], step: Any) -> None:
        self._store(None, values, step)
        self._dispatcher.step = step

    def _write_made(
        self, tag: str, make: Callable[[], Summary.Value], step: Step, every: int = 1, wall_time: float | None = None
    ) -> None:
        """For a summary of no arrays."""
        self._write({_check_tag(tag): []}, make, make, step, every, wall_time)

    def _write(
        self,
        arguments: Mapping[str, Sequence[Any]],
        encode: Callable[..., Any],
        check: Callable[..., object],
        step: Step,
        every: int,
        wall_time: float | None = None,
    ) -> None:
        self._require_open(next(iter(arguments), "{}"))
        store = functools.partial(self._store, _check_wall_time("wall_time", wall_time))
        self._dispatcher.write(Call(arguments, encode, check, store), step, every)

    def _store(self, wall_time: float | None, summaries: Mapping[str, Any], step: int) -> None:
        """Each summary gets an event of its own, as a rewind needs, and all go out in one write."""
        if self._file is None:
            return
        start = Event(wall_time=time.time() if wall_time is None else wall_time, step=step).SerializeToString()
        records = []
        try:
            for tag, summary in summaries.items():
                if type(summary) in _NUMBERS and tag not in self._unwritten_descriptions:
                    records.append(frame(start + scalar_payload(tag, summary)))
                elif not isinstance(summary, projector.Embedding):
                    records += [frame(start + payload) for payload in self._payloads(tag, summary)]
                elif self._projector is not None:
                    self._projector.add(tag, step, summary)
            self._file.write(b"".join(records))
        except OSError as error:
            raise self._explain(error) from error

    def _payloads(self, tag: str, summary: Any) -> Iterator[bytes]:
        if isinstance(summary, media.Histogram):
            yield from self._payloads(tag, Summary.Value(histo=summary.finite))
            if summary.non_finite_share or tag in self._histograms_with_gaps:
                if tag not in self._histograms_with_gaps:
                    self._unwritten_descriptions.setdefault(f"{tag}/non_finite_share", _NON_FINITE_SHARE)
                self._histograms_with_gaps.add(tag)
                yield from self._payloads(f"{tag}/non_finite_share", summary.non_finite_share)
            return
        if isinstance(summary, Summary.Value):
            event = Event(summary=Summary(value=[summary]))
        else:
            event = Event.FromString(scalar_payload(tag, summary))
        value = event.summary.value[0]
        value.tag = tag.encode(errors="replace")
        if description := self._unwritten_descriptions.pop(tag, None):
            _add_description(value, description)
        yield event.SerializeToString()

    def _write_event(self, event: Event) -> None:
        if self._file is not None:
            try:
                self._file.write(framed(event))
            except OSError as error:
                raise self._explain(error) from error

    def _rewind(self, step: int, scope: rewinding.Scope = rewinding.EVERY_TAG) -> None:
        if self._file is not None:
            with self._explaining_storage_errors():
                rewinding.rewind(self._file, step, scope)

    def _rewind_embeddings(self, step: int) -> None:
        if self._projector is not None:
            with self._explaining_storage_errors():
                self._projector.rewind(step)

    def _replace_hparams(self) -> None:
        self._rewind(STEP_LIMIT)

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


def _release(file: EventFile, backlog: Backlog) -> None:
    file.release()
    backlog.raise_error()


def _check_tag(tag: Any) -> str:
    if not isinstance(tag, str) or not tag:
        hint = " For a dict, use `scalars` or `histograms`." if isinstance(tag, Mapping) else ""
        raise UsageError(f"A summary's first argument is its tag, which must be text, but is {tag!r}.{hint}")
    return tag


def _alone(leaves: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {tag: [leaf] for tag, leaf in leaves.items()}


def _add_description(value: summary_pb2.Summary.Value, description: str) -> None:
    """TensorBoard reads a tag's first metadata alone. Its default loader keeps only that which names a data class."""
    value.metadata.summary_description = description.encode(errors="replace")
    if (kind := value.WhichOneof("value")) in _PLUGINS:
        value.metadata.plugin_data.plugin_name, value.metadata.data_class = _PLUGINS[kind]
