"""Imports the user's modules. A run may come from anyone, so what its files name is checked first."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from traxel.errors import UsageError, summarize

logger = logging.getLogger(__name__)

# Traxel opens these ids itself, and says which extra installs them.
_PREFIXES_OF_EXTRAS = ("ale_py", "gymnax", "mujoco_playground")


@contextlib.contextmanager
def named_by(source: Path) -> Iterator[None]:
    """Marks what is imported in the block as the choice of a run or dataset, and not of the caller.

    No module inside its folder can then be imported, even by way of another, and `import_module` announces the
    others. One that the caller has imported already passes, since nothing of it runs again.

    Args:
      source: The folder, or the file, checkpoint or snapshot in it that holds the names.
    """
    # A URL's path holds no credentials, and may well be on this machine.
    guard, search_path = _Guard(Path(getattr(source, "path", source))), list(sys.path)
    sys.meta_path.insert(0, guard)
    try:
        yield
    except BaseException:
        sys.path[:] = search_path
        raise
    finally:
        sys.meta_path.remove(guard)


def import_module(name: str) -> ModuleType:
    """Imports a module that is installed or in the working directory, or raises `ImportError`.

    The working directory joins `sys.path` only for a module that is there. It may be a run's folder, whose files
    would otherwise stand in for any optional package that some library tries.
    """
    parts = name.split(".")
    if not all(parts):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    if _find(parts[0]) is None and PathFinder.find_spec(parts[0], [str(Path.cwd())]):
        sys.path.append(str(Path.cwd()))
    guard = next((finder for finder in sys.meta_path if isinstance(finder, _Guard)), None)
    with guard.announcing(name) if guard else contextlib.nullcontext():
        return importlib.import_module(name)


def import_modules(names: Sequence[str]) -> None:
    """Imports what the caller names by `--import`."""
    for name in names:
        _import_or_refuse(name, f"Cannot import {name}")


def import_env_module(env: Any) -> None:
    """Imports the module of an id such as 'my_module:MyEnv-v0', before Gymnasium would do so unchecked."""
    if isinstance(env, str) and ":" in env and (module := env.partition(":")[0]) not in _PREFIXES_OF_EXTRAS:
        _import_or_refuse(module, f"Cannot make the environment {env!r}")


def run_folder(place: Path) -> Path:
    """Returns the folder of the run that a file, a kept checkpoint or a snapshot belongs to."""
    folder = (place.parent if place.is_file() else place).resolve()
    if not (folder / "config.gin").exists():
        for inner in (folder, folder.parent):
            if inner.name in ("checkpoints", "snapshots", "set_aside"):
                return inner.parent
    return folder


def group_folder(run: Path) -> Path:
    """Returns the folder of the study or group that a run is a member of, or else the run's own."""
    above = list(run.parents) if run.name.startswith("seed_") else []
    studies = [folder for folder in above[2:3] if (folder / "study.json").is_file()]
    return next(iter(studies + [folder for folder in above[:2] if (folder / "group.json").is_file()]), run)


class _Guard:
    """A finder that is asked before all others, and finds nothing of its own."""

    def __init__(self, source: Path) -> None:
        self._source, self._folder = source, group_folder(run_folder(source))
        # The Python that is running is trusted already, even if it is installed in that folder.
        self._own_python = Path(sys.prefix).resolve()
        self._wanted = ""

    @contextlib.contextmanager
    def announcing(self, name: str) -> Iterator[None]:
        outer, self._wanted = self._wanted, name
        try:
            yield
        finally:
            self._wanted = outer

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if (spec := _find(name, path)) is None:
            return
        is_wanted = f"{self._wanted}.".startswith(f"{name}.")
        places = [spec.origin] if spec.origin and spec.has_location else spec.submodule_search_locations or []
        if any(map(self._holds, map(Path, places))):
            module = self._wanted if is_wanted else name
            raise UsageError(
                f"{self._source} asks for the module {module}, which lies in the same folder, {self._folder}. "
                f"Code that comes with a run is run only if you name it. If you trust it, add --import={module}, "
                "or in Python import it first."
            )
        if name.rpartition(".")[2] == "__main__":
            raise UsageError(f"{self._source} asks for {name}, which is a program and no module. Nothing was run.")
        if is_wanted and spec.origin:
            logger.warning("Importing %s (%s), which %s asks for.", name, spec.origin, self._source)

    def _holds(self, place: Path) -> bool:
        """A link counts both where it lies and where it leads."""
        if self._folder in self._own_python.parents and place.resolve().is_relative_to(self._own_python):
            return False
        return any(each.resolve().is_relative_to(self._folder) for each in (place, *place.absolute().parents))


def _import_or_refuse(name: str, failure: str) -> None:
    try:
        import_module(name)
    except ImportError as error:
        raise UsageError(
            f"{failure} ({summarize(error)}). The module must be installed, or in the working directory."
        ) from error


def _find(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    finders = [finder for finder in sys.meta_path if not isinstance(finder, _Guard)]
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
