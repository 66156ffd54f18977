"""Writes embeddings for the Projector tab, which reads files that a config lists, and no events."""

import contextlib
import fcntl
import hashlib
import io
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from google.protobuf import text_format  # type: ignore[import-untyped]
from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo, ProjectorConfig

from traxel.errors import UsageError, summarize
from traxel.jaxboard import media
from traxel.jaxboard.event_file import write_whole
from traxel.text import printable

_CONFIG = "projector_config.pbtxt"
_FOLDER = "embeddings"
_MAX_POINTS = 100_000  # The page asks for no more.
_MAX_SPRITE_SIDE = 8192
# The page puts a name into an address unescaped.
_URL_ESCAPES = {ord(character): f"\\x{ord(character):x}" for character in "#%&+"}


class Embedding(NamedTuple):
    """`files` holds the content of each by its suffix, and `thumbnail_side` is 0 without a sprite."""

    shape: tuple[int, ...]
    files: Mapping[str, bytes]
    thumbnail_side: int


class Columns(NamedTuple):
    """Says what the arrays after the vectors are: a column of labels for each of `names`, then any images."""

    names: list[str]
    has_images: bool

    def check(self, vectors: Any, *others: Any) -> None:
        shape = media.as_numbers(vectors).shape
        if len(shape) != 2 or not 1 <= shape[0] <= _MAX_POINTS or shape[1] < 2:
            raise UsageError(
                f"Vectors must have shape [N, D], with N from 1 to {_MAX_POINTS:,} and D of 2 or more, "
                f"but have {shape}. Reshape them, or take a sample."
            )
        for name, column in zip(self.names, others, strict=False):
            if (found := _as_labels(column).shape) != shape[:1]:
                raise UsageError(
                    f"{name!r} must have one entry for each of {shape[0]} vectors, but has shape {found}. "
                    "Give several columns of labels as a dict."
                )
        if self.has_images:
            images = media.as_numbers(others[-1])
            media.check_images(images, None, None)
            if len(images) != shape[0]:
                raise UsageError(f"There are {shape[0]} vectors, but {len(images)} images.")
            if _grid_side(images) * max(images.shape[1:3]) > _MAX_SPRITE_SIDE:
                raise UsageError(
                    f"Images of shape {images.shape} do not fit the Projector's square of {_MAX_SPRITE_SIDE} pixels. "
                    "Shrink them, or take a sample."
                )

    def encode(self, vectors: Any, *others: Any) -> Embedding:
        self.check(vectors, *others)
        with np.errstate(over="ignore"):
            points = media.as_numbers(vectors).astype(np.float32)
        if not np.isfinite(points).all():
            raise UsageError("Vectors must be finite in float32, but some are not. Leave those out.")
        np.savetxt(table := io.BytesIO(), points, "%.9g", "\t")
        files, side = {"vectors.tsv": table.getvalue()}, 0
        if self.names:
            files["labels.tsv"] = _encode_labels(dict(zip(self.names, others, strict=False)))
        if self.has_images:
            files["sprite.png"], side = _encode_sprite(media.as_numbers(others[-1]))
        return Embedding(points.shape, files, side)


def split_arguments(labels: Any, images: Any) -> tuple[Columns, list[Any]]:
    named = labels if isinstance(labels, Mapping) else {} if labels is None else {"labels": labels}
    columns = [_as_labels(each) if isinstance(each, list | tuple) else each for each in named.values()]
    return Columns([str(name) for name in named], images is not None), columns + ([] if images is None else [images])


class Projector:
    """A folder's embeddings. One that is replaced or rewound leaves the config, and its files stay."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own_paths: set[str] = set()

    def add(self, tag: str, step: int, embedding: Embedding) -> None:
        name = f"{_visible(tag).translate(_URL_ESCAPES)} (step {step})"
        digest = hashlib.sha256(b"".join([name.encode(), *embedding.files.values()])).hexdigest()
        paths = {suffix: f"{_FOLDER}/{step}.{digest[:16]}.{suffix}" for suffix in embedding.files}
        (self._folder / _FOLDER).mkdir(exist_ok=True)
        for suffix, content in embedding.files.items():
            write_whole(self._folder / paths[suffix], content)
        entry = EmbeddingInfo(
            tensor_name=name,
            tensor_shape=embedding.shape,
            tensor_path=paths["vectors.tsv"],
            metadata_path=paths.get("labels.tsv"),
        )
        if embedding.thumbnail_side:
            entry.sprite.image_path = paths["sprite.png"]
            entry.sprite.single_image_dim.extend(2 * [embedding.thumbnail_side])
        self._own_paths.add(entry.tensor_path)
        self._update(lambda other: other.tensor_name == name, [entry])

    def rewind(self, step: int) -> None:
        """Sets aside what other writers added from `step` on. Another library's embeddings stay."""

        def is_dead(entry: EmbeddingInfo) -> bool:
            match = re.fullmatch(rf"{_FOLDER}/(-?\d+)\.\w+\.vectors\.tsv", entry.tensor_path)
            return match is not None and int(match[1]) >= step and entry.tensor_path not in self._own_paths

        if (self._folder / _FOLDER).is_dir():
            self._update(is_dead, [])

    def _update(self, is_dead: Callable[[EmbeddingInfo], bool], added: list[EmbeddingInfo]) -> None:
        with self._locked():
            config = self._read_config()
            dead = [entry for entry in config.embeddings if is_dead(entry)]
            if dead:
                listed = text_format.MessageToBytes(ProjectorConfig(embeddings=dead), as_utf8=False)
                name = f"abandoned.{int(time.time())}.{hashlib.sha256(listed).hexdigest()[:8]}.pbtxt"
                write_whole(self._folder / _FOLDER / name, listed)
            if dead or added:
                kept = [entry for entry in config.embeddings if not is_dead(entry)]
                changed = ProjectorConfig(model_checkpoint_path=config.model_checkpoint_path, embeddings=kept + added)
                write_whole(self._folder / _CONFIG, text_format.MessageToBytes(changed, as_utf8=False))

    def _read_config(self) -> ProjectorConfig:
        path = self._folder / _CONFIG
        try:
            return text_format.Parse(path.read_bytes() if path.exists() else b"", ProjectorConfig())
        except text_format.ParseError as error:
            raise UsageError(f"{path} is damaged ({summarize(error)}). Fix it or delete it.") from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Other threads and processes share the config."""
        descriptor = os.open(self._folder / _FOLDER, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some network file systems lock no folders.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may hold the descriptor too.
            os.close(descriptor)


def _as_labels(column: Any) -> npt.NDArray[Any]:
    """NumPy would turn the numbers in a mixed list into text of its own."""
    return media.as_array(column, object if isinstance(column, list | tuple) else None)


def _encode_labels(columns: dict[str, Any]) -> bytes:
    """The page takes the first line for a header exactly if it has a tab."""
    texts = [[name, *map(media.to_text, _as_labels(column))] for name, column in columns.items()]
    if list(columns) == ["labels"]:
        del texts[0][0]
    elif len(texts) == 1:
        texts.append(["row", *map(str, range(len(texts[0]) - 1))])
    return "".join("\t".join(map(_visible, row)) + "\n" for row in zip(*texts, strict=True)).encode()


def _visible(text: str) -> str:
    """The page knows no quoting, and skips blank lines, which would shift all later labels."""
    escaped = printable(text)
    return escaped if escaped.strip() else f"'{escaped}'"


def _grid_side(images: npt.NDArray[Any]) -> int:
    return math.ceil(math.sqrt(len(images)))


def _encode_sprite(images: npt.NDArray[Any]) -> tuple[bytes, int]:
    """The page draws every thumbnail as a square."""
    side = max(images.shape[1:3])
    margins = [((side - size) // 2, (side - size + 1) // 2) for size in images.shape[1:3]]
    squares = np.pad(images, [(0, 0), *margins, (0, 0)][: images.ndim])
    grid = media.tile_images(squares, _grid_side(images), _grid_side(images))
    return media.encode_image(grid).encoded_image_string, side
