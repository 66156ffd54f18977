"""Reads from a run's event files what a checkpoint has made final."""

import io
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from traxel.jaxboard.records import PREFIX, records_in
from traxel.jaxboard.rewinding import HPARAMS_TAG
from traxel.jaxboard.run_writer import find_run_subfolders
from traxel.trainer.trackers.tracker import Kind, Setting
from traxel.trainer.tracking.overview import BAND_PREFIX, ROOT
from traxel.trainer.tracking.stock_metrics import OF_A_START
from traxel.urls import is_remote, retried

_KINDS_BY_PLUGIN: dict[str, Kind] = {"scalars": "scalar", "histograms": "histogram", "text": "text"}
_LAYOUT_PLUGINS = ("hparams", "custom_scalars")
_OF_A_START = {note.curve for note in OF_A_START}
_CHECKSUM_BYTES = 4


class Commit(NamedTuple):
    """Where a checkpoint stands. No resume takes back what was logged up to there.

    Attributes:
      phase_steps: The counter of each subfolder that has its own.
      is_finished: Whether the run has reached its budget, or was stopped for a reason of its own.
    """

    step: int
    phase_steps: Mapping[str, int]
    is_finished: bool

    def phase_of(self, folder: str) -> str | None:
        top = folder.partition("/")[0]
        return top if top in self.phase_steps else None

    def step_of(self, folder: str) -> int:
        return self.phase_steps[phase] if (phase := self.phase_of(folder)) else self.step


class Curve(NamedTuple):
    folder: str
    tag: str
    kind: Kind


class Logged(NamedTuple):
    step: int
    wall_time: float
    curve: Curve
    value: Any


class Position(NamedTuple):
    """How far a file was read. The bytes before that place tell whether a resume has rewritten it since."""

    offset: int = 0
    before: bytes = b""


class EventReader:
    """Goes on in each file where it left off, so that a read costs what is new.

    Attributes:
      positions: By the file's name in the run. `read` leaves it to the caller to move them on.
      settings: The latest columns of the HParams tab.
      ahead: The tags that the last read passed over, since they lie beyond the checkpoint.
      unsupported: The tags of plugins that only TensorBoard can show.
    """

    def __init__(self, run: Path) -> None:
        self.positions: dict[str, Position] = {}
        self.settings: dict[str, Setting] = {}
        self.ahead: set[str] = set()
        self.unsupported: set[str] = set()
        self._run = run
        self._own_folders: set[str] = set()
        self._plugins: dict[tuple[str, str], str] = {}
        self._hparams: dict[str, tuple[float, dict[str, Setting]]] = {}

    def read(
        self, commit: Commit, is_wanted: Callable[[Curve, int, float], bool]
    ) -> tuple[list[Logged], dict[str, Position]]:
        """Returns summaries by step, and the positions after them. `is_wanted` takes a curve, a step and a time."""
        sizes = self._list_files()
        while True:
            found: list[Logged] = []
            positions, self.ahead = dict(self.positions), set()
            for name, size in sizes.items():
                if size != positions.get(name, Position()).offset:
                    positions[name] = self._read_file(name, commit, is_wanted, found)
            # A resume moves records to a new file before it takes them out of the old ones.
            listed, sizes = sizes, self._list_files()
            if sizes.keys() == listed.keys():
                break
        self.settings = {}
        for _, columns in sorted(self._hparams.values(), key=lambda each: each[0]):
            self.settings |= columns
        return sorted(found, key=lambda each: (each.step, each.wall_time)), positions

    def _list_files(self) -> dict[str, int]:
        """Leaves out the subfolders of the user's own writers, which may count other steps, and other runs."""
        sizes = _event_file_sizes(self._run)
        if {_folder_of(name) for name in sizes} - self._own_folders:
            self._own_folders = {ROOT, *_find_subfolders(self._run)}
        return {name: sizes[name] for name in sorted(sizes) if _folder_of(name) in self._own_folders}

    def _read_file(
        self, name: str, commit: Commit, is_wanted: Callable[[Curve, int, float], bool], found: list[Logged]
    ) -> Position:
        """Returns the place of the first summary beyond the checkpoint, or else the end."""
        folder, position = _folder_of(name), self.positions.get(name, Position())
        start = position.offset - len(position.before)
        data = _read_from(self._run / name, start)
        if not data.startswith(position.before):
            position, start, data = Position(), 0, _read_from(self._run / name, 0)
        last_step, is_held = commit.step_of(folder), False
        for event, end in _events_in(data, len(position.before)):
            for value in event.summary.value:
                if _only_repeats(folder, value.tag):
                    continue
                if event.step > last_step:
                    if (folder, value.tag) not in _OF_A_START:  # They lie at its first step, even if it takes none.
                        self.ahead.add(f"{folder}/{value.tag}")
                    is_held = True
                elif value.tag == HPARAMS_TAG:
                    if event.wall_time >= self._hparams.get(folder, (0, {}))[0]:
                        self._hparams[folder] = event.wall_time, _columns(value.metadata.plugin_data.content)
                elif kind := self._kind_of(folder, value):
                    curve = Curve(folder, value.tag, kind)
                    if is_wanted(curve, event.step, event.wall_time):
                        found.append(Logged(event.step, event.wall_time, curve, _content(kind, value)))
            if not is_held:
                position = Position(start + end, data[end - _CHECKSUM_BYTES : end])
        return position

    def _kind_of(self, folder: str, value: Any) -> Kind | None:
        match value.WhichOneof("value"):
            case "simple_value":
                return "scalar"
            case "histo":
                return "histogram"
            case "audio":
                return "audio"
            case "image":
                return "video" if value.image.encoded_image_string.startswith(b"GIF") else "image"
        # A writer may give a tag's metadata with its first value alone.
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get((folder, value.tag), "")
        self._plugins[folder, value.tag] = plugin
        if plugin not in (*_KINDS_BY_PLUGIN, *_LAYOUT_PLUGINS):
            self.unsupported.add(f"{folder}/{value.tag}")
        return _KINDS_BY_PLUGIN.get(plugin)


def _only_repeats(folder: str, tag: str) -> bool:
    """The overview and the bands arrange other curves for TensorBoard."""
    return tag != HPARAMS_TAG if folder == ROOT else tag.startswith(BAND_PREFIX)


def _content(kind: Kind, value: Any) -> Any:
    from tensorboard.util.tensor_util import make_ndarray  # It is slow to import, and few runs have a tracker.

    array: Any = make_ndarray(value.tensor) if value.HasField("tensor") else None
    match kind:
        case "scalar":
            return value.simple_value if array is None else float(array)
        case "histogram" if array is not None:  # Each row is a bucket's left edge, right edge and count.
            return {"edges": [*array[:1, 0].tolist(), *array[:, 1].tolist()], "counts": array[:, 2].tolist()}
        case "histogram":
            limits = list(value.histo.bucket_limit)
            return {"edges": [min([value.histo.min, *limits]), *limits], "counts": list(value.histo.bucket)}
        case "text":
            rows = array.tolist() if array.ndim == 2 else [[cell] for cell in array.flat]
            return textwrap.dedent("\n".join(b" | ".join(row).decode(errors="replace") for row in rows))
        case "audio":
            return value.audio.encoded_audio_string
    return value.image.encoded_image_string


def _columns(content: bytes) -> dict[str, Setting]:
    """The plugin stores every number as a float."""
    stored = HParamsPluginData.FromString(content).session_start_info.hparams
    cells = {name: getattr(stored[name], stored[name].WhichOneof("kind")) for name in sorted(stored)}
    return {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in cells.items()}


def _events_in(data: bytes, offset: int) -> Iterator[tuple[Event, int]]:
    """Yields each whole record's event and its end."""
    for record, event in records_in(io.BytesIO(data[offset:])):
        offset += len(record)
        if event is not None:
            yield event, offset


def _read_from(path: Any, offset: int) -> bytes:
    if is_remote(path):
        return retried(lambda: path.fs.cat_file(path.path))[offset:]  # A writer keeps each object small.
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()


def _event_file_sizes(run: Any) -> dict[str, int]:
    if is_remote(run):
        listing = retried(lambda: run.fs.find(run.path, detail=True))
        paths = {os.path.relpath(path, run.path): each["size"] for path, each in listing.items()}
        return {name: size for name, size in paths.items() if f"/{PREFIX}" in f"/{name}"}
    files = [Path(folder, name) for folder, _, names in os.walk(run) for name in names if name.startswith(PREFIX)]
    return {file.relative_to(run).as_posix(): file.stat().st_size for file in files}


def _find_subfolders(run: Path) -> list[str]:
    try:
        return find_run_subfolders(run)
    except FileNotFoundError:  # A save has deleted an old checkpoint's folder in mid-search.
        return find_run_subfolders(run)


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]
