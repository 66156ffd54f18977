"""Turns on JAX's persistent compilation cache, so that a second start skips compiling."""

import contextlib
import logging
import os
from pathlib import Path

import jax

from traxel.errors import summarize

logger = logging.getLogger(__name__)

MAX_BYTES = 1 << 30


def use_compilation_cache() -> None:
    """Whatever the user set through JAX's own variables stays as it is."""
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "traxel", "jax")
    try:
        _make_private(folder := folder.expanduser())
        _trim(folder)
    except (OSError, RuntimeError) as error:  # A user may have no home folder.
        logger.warning(
            "Cannot keep compiled programs in %s (%s), so each start compiles anew. "
            "Set XDG_CACHE_HOME to a folder of your own.",
            *(folder, summarize(error)),
        )
    else:
        jax.config.update("jax_compilation_cache_dir", str(folder))


def _make_private(folder: Path) -> None:
    """A program holds its environment's data, and whoever can write one can run code as this user."""
    for each in (folder.parent, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)
        if each.stat().st_uid != os.getuid():
            raise PermissionError("it is another user's")
        each.chmod(0o700)


def _trim(folder: Path) -> None:
    """Keeps the programs that were used last.

    JAX's own limit reads the whole folder at each compilation, and stops caching for good once a kill has left an
    entry without its time.
    """
    entries = []
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            if path.is_file():
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MAX_BYTES:
            path.unlink(missing_ok=True)
