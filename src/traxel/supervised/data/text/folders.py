"""Finds the text files in folders."""

import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.supervised.data.files.reading import CHUNK_SIZE, open_unpacked, reading

logger = logging.getLogger(__name__)

_TEXT = re.compile(r".*\.txt(\.(gz|bz2|xz))?", re.IGNORECASE)
_PACKED_OTHERWISE = re.compile(r".*\.txt\.(7z|br|lz4|rar|z|zip|zst)", re.IGNORECASE)


def list_files(setting: str, paths: Any) -> list[Path]:
    """Takes one path or a list, each of a file or a folder."""
    given = checks.tuple_of(checks.local_path)(setting, paths)
    return [file for path in given for file in (_text_files_in(path) if path.is_dir() else [path])]


def _text_files_in(folder: Path) -> list[Path]:
    found = sorted(_files_under(folder))
    texts = {file for file in found if _TEXT.fullmatch(file.name)}
    for file in found:
        if _PACKED_OTHERWISE.fullmatch(file.name) and file.with_suffix("") not in texts:
            raise UsageError(f"Cannot read {file}: only gzip, bzip2 and xz are unpacked. Unpack it, or move it away.")
    if not texts:
        raise UsageError(f"The folder {folder} holds no .txt file. Name the files themselves.")
    if others := [file for file in found if file not in texts]:
        logger.info("Reading the .txt files of %s, and not its %d others, such as %s.", folder, len(others), others[0])
    # `gunzip --keep` leaves both, and a text that is read twice would reach from training into the held-out part.
    copies = {file for file in texts if (plain := file.with_suffix("")) in texts and _digest(file) == _digest(plain)}
    return sorted(texts - copies)


def _files_under(top: Path) -> Iterator[Path]:
    """Enters each folder once, by its own name before any link's. macOS and Jupyter leave hidden copies."""
    waiting, entered = [top], set(top.resolve().parents)
    while waiting:
        folder = waiting.pop()
        if folder.resolve() in entered:
            continue
        entered.add(folder.resolve())
        with reading(folder):
            entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
            for entry in entries:
                if entry.is_dir():
                    waiting.insert(0 if entry.is_symlink() else len(waiting), entry)
                elif entry.exists():
                    yield entry
                else:
                    raise UsageError(f"{entry} is a link to {entry.readlink()}, which is not there. Fix or remove it.")


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with reading(path), open_unpacked(path) as file:
        while chunk := file.read(CHUNK_SIZE):
            digest.update(chunk)
    return digest.digest()
