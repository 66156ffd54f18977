"""The errors that Traxel raises on purpose, and helpers for wording them."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class TraxelError(Exception):
    """An error whose message names the cause and the fix, so it needs no traceback."""


class UsageError(TraxelError, ValueError):
    """Bad input: a setting, a file, an environment or a folder. The commands exit with status 2."""


class RunError(TraxelError, RuntimeError):
    """A run that cannot go on. The commands exit with status 1."""


class LockedError(UsageError):
    """Another trainer or process holds the folder."""


class NonFiniteError(RunError):
    """A run that has diverged. All its hosts see that alike."""


def non_finite_error(source: str, step: int, fix: str) -> RunError:
    return NonFiniteError(f"Stopped at step {step}: {source} is not finite. No checkpoint was replaced. {fix}")


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the known name nearest to `name`, or "" if none is near."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def summarize(error: BaseException) -> str:
    """Returns another library's error as one line, to quote inside a message of ours."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}"


def install_hint(extra: str) -> str:
    return f"Install it with `pip install '.[{extra}]'` in a Traxel checkout."


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports a module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{purpose} needs the {extra} extra ({summarize(error)}). {install_hint(extra)}") from error
