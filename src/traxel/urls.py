"""Places that an fsspec URL names."""

import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from traxel.errors import UsageError, import_extra, summarize

if TYPE_CHECKING:
    import asyncio

Result = TypeVar("Result")

PATIENCE_SECONDS = 15.0
_FIRST_PAUSE_SECONDS = 0.25


def is_remote(place: Any) -> bool:
    return hasattr(place, "fs")


def is_url(value: Any) -> bool:
    return isinstance(value, str) and ("://" in value or value.lower().startswith("file:/"))


def open_url(name: str, url: str) -> Path:
    """Returns what stands in for a `Path` there. Another process may be writing, so no listing is cached."""
    if url.startswith("file://"):
        return Path(url.removeprefix("file://"))
    upath = import_extra("upath", "remote", f"{name} is a URL, which")
    try:
        place = upath.UPath(url.rstrip("/"), use_listings_cache=False)
        system = place.fs
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"{name} is {url}, which fsspec cannot open ({summarize(error)}). Install its driver."
        ) from error
    if system.async_impl and system.loop.get_exception_handler() is None:
        system.loop.set_exception_handler(_report_unless_disconnected)
    try:
        retried(lambda: system.ls(place.path, detail=False))
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UsageError(f"Cannot reach {url}: {error.strerror}. Check the address and the credentials.") from error
    return place


def _report_unless_disconnected(loop: "asyncio.AbstractEventLoop", context: dict[str, Any]) -> None:
    """aiohttp's sending task can fail beside its request, whose own error is already retried or reported."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


def retried(request: Callable[[], Result]) -> Result:
    """Tries again after whatever may pass. Each driver has errors of its own, so all become an `OSError`."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
            raise type(error)(error.errno or errno.EIO, error.strerror or summarize(error)) from error
        except Exception as error:
            if time.monotonic() + pause > deadline:
                raise OSError(errno.EIO, f"the storage keeps failing ({summarize(error)})") from error
        time.sleep(pause)
        pause *= 2


def upload(place: Any, data: bytes, **options: Any) -> None:
    """An object store shows an object whole or not at all."""
    retried(lambda: place.fs.pipe_file(place.path, data, **options))
