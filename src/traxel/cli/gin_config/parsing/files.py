"""Finds gin files and reads them."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from traxel.cli import shipped
from traxel.errors import UsageError, suggest
from traxel.settings.checks import local_path

MAX_FILE_BYTES = 1 << 20


def find(name: str, including_file: Path | None) -> Path:
    """Looks beside the including file, in the working directory, among the shipped configs, then in packages."""
    path = local_path("the config file's name", name)
    nearby = [including_file.parent / path, path] if including_file else [path]
    candidates = [*nearby, shipped.folder() / path, shipped.folder() / f"{path}.gin"]
    if found := next(filter(_is_readable, candidates), None) or next(filter(_is_readable, _in_packages(path)), None):
        return found
    looked = ", ".join(dict.fromkeys(str(candidate.absolute().parent) for candidate in nearby))
    raise UsageError(
        f"there is no config {name!r} in {looked}, in an installed package, or among those that `traxel configs` "
        f"lists.{suggest(path.stem, shipped.names())}"
    )


def _in_packages(path: Path) -> Iterator[Path]:
    """Takes 'pkg/configs/x.gin' and 'pkg.configs/x.gin', as gin does. Unlike gin, it runs none of the package."""
    package, *folders = path.parent.as_posix().replace(".", "/").split("/")
    spec = importlib.util.find_spec(package) if package.isidentifier() and package != "__main__" else None
    for root in (spec and spec.submodule_search_locations) or ():
        yield Path(root, *folders, path.name)


def _is_readable(path: Path) -> bool:
    """A pipe will do: `--config_file=<(...)`."""
    try:
        return path.exists() and not path.is_dir()
    except OSError:
        return False


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    return decode(data, str(path))


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB, the limit for a gin file. Is it the right file?")
    fix = "Save it as UTF-8: choose that encoding in your editor's Save As, or convert it with iconv."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{name} is not UTF-8: line {line} has the byte {error.object[error.start]:#x}. {fix}"
        ) from None
    if "\0" in text:
        raise UsageError(f"{name} is binary, or UTF-16. {fix}")
    # Ctrl-Z ends a file that DOS tools wrote.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
