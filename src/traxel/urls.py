"""Places that an fsspec URL names."""

import errno
import os
import posixpath
import threading
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from traxel.errors import UsageError, import_extra, summarize
from traxel.secrets import redact_text

if TYPE_CHECKING:
    import asyncio

Result = TypeVar("Result")

PATIENCE_SECONDS = 15.0
_FIRST_PAUSE_SECONDS = 0.25

# upath makes a class for a protocol on first use, and two threads would get classes that refuse each other's paths.
_making_a_path = threading.Lock()
os.register_at_fork(
    before=_making_a_path.acquire, after_in_parent=_making_a_path.release, after_in_child=_making_a_path.release
)


def is_remote(place: Any) -> bool:
    return hasattr(place, "fs")


def is_url(value: Any) -> bool:
    return isinstance(value, str) and ("://" in value or value.lower().startswith("file:/"))


def open_url(name: str, url: str) -> Path:
    """Returns what stands in for a `Path` there. Another process may be writing, so no listing is cached."""
    if url.lower().startswith(("file:", "local:")):
        return _local_path(name, url)
    upath = import_extra("upath", "remote", f"{name} is a URL, which")
    try:
        with _making_a_path:
            place = upath.UPath(url.rstrip("/"), use_listings_cache=False)
        system = place.fs
    except (ImportError, ValueError) as error:
        raise UsageError(
            redact_text(f"{name} is {url}, which fsspec cannot open ({summarize(error)}). Install its driver.")
        ) from error
    except Exception as error:  # Some drivers connect at once, and each has errors of its own.
        raise _unreachable(url, summarize(error)) from error
    if system.async_impl and system.loop.get_exception_handler() is None:
        system.loop.set_exception_handler(_report_unless_disconnected)
    try:
        retried(lambda: system.ls(place.path, detail=False))
    except FileNotFoundError:
        pass
    except OSError as error:
        raise _unreachable(url, error.strerror) from error
    return place


def _local_path(name: str, url: str) -> Path:
    """A question mark or a hash is a part of the name, as it is for fsspec."""
    rest = url.partition(":")[2]
    host, slash, path = rest.removeprefix("//").partition("/") if rest.startswith("//") else ("", "", rest)
    if host.lower() not in ("", "localhost"):
        raise UsageError(
            redact_text(f"{name} is {url}, in which {host!r} would be another machine. ")
            + "Write a plain path, or file:/// and an absolute one."
        )
    return Path(urllib.parse.unquote(slash + path))


def _unreachable(url: str, reason: str | None) -> UsageError:
    return UsageError(redact_text(f"Cannot reach {url}: {reason}. Check the address and the credentials."))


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
                raise OSError(errno.EIO, redact_text(f"the storage keeps failing ({summarize(error)})")) from error
        time.sleep(pause)
        pause *= 2


def has_real_folders(system: Any) -> bool:
    """fsspec does not say. Its drivers for object stores are the asynchronous ones."""
    return not system.async_impl and "memory" not in system.protocol


def upload(place: Any, data: bytes, mode: str = "overwrite") -> None:
    """The file appears whole or not at all. With the mode "create", one that is there raises `FileExistsError`."""
    system, path = place.fs, place.path

    def through_a_partial_file() -> None:
        folder, name = posixpath.split(path)
        system.makedirs(folder, exist_ok=True)
        if mode == "create":
            system.pipe_file(path, data, mode=mode)
        else:
            # TensorBoard reads any file with "tfevents" in its name.
            partial = f"{folder}/.{name.replace('tfevents', 'events')}.partial"
            system.pipe_file(partial, data)
            system.mv(partial, path)

    retried(through_a_partial_file if has_real_folders(system) else lambda: system.pipe_file(path, data, mode=mode))
