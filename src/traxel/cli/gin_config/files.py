"""Finds gin files and decodes them."""

import codecs
import logging
from pathlib import Path

from traxel.cli import shipped
from traxel.errors import UsageError, suggest
from traxel.settings.checks import local_path

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_ENCODINGS_BY_MARK = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "UTF-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "UTF-16"),
]


def find(name: str, including_file: Path | None, place: str) -> Path:
    """Looks beside the including file, then in the working directory, then among the shipped configs."""
    path = local_path(f"{place}: the config file's name", name)
    beside = [including_file.parent / path] if including_file else []
    candidates = [*beside, path, shipped.folder() / path, shipped.folder() / f"{path}.gin"]
    for candidate in candidates:
        try:
            if candidate.exists() and not candidate.is_dir():
                return candidate
        except OSError:
            continue
    looked = ", ".join(dict.fromkeys(str(candidate.absolute().parent) for candidate in [*beside, path]))
    raise UsageError(
        f"{place}: there is no config {name!r} in {looked}, or among those that `traxel configs` lists."
        f"{suggest(path.stem, shipped.names())}"
    )


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, the limit for a gin file. Is it the right file?")
    text = _decode(data, path)
    if "\0" in text:
        raise UsageError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    # Ctrl-Z ends a file that DOS tools wrote.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _decode(data: bytes, path: Path) -> str:
    marked = next((encoding for marks, encoding in _ENCODINGS_BY_MARK if data.startswith(marks)), None)
    for encoding in [marked] if marked else ["utf-8-sig", "Windows-1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if encoding != "utf-8-sig":
            logger.warning("%s is not UTF-8, so it is read as %s.", path, encoding)
        return text
    raise UsageError(f"{path} is neither UTF-8 nor valid {marked or 'Windows-1252'}. Save it as UTF-8.")
