"""Rewords the errors that pass through gin."""

import contextlib
import re
from collections.abc import Iterator

from traxel.cli.gin_config import hiding, internals
from traxel.cli.gin_config.bindings import Config
from traxel.errors import RunError, TraxelError, UsageError, summarize

_MISSING_BINDING = re.compile(
    r"(\w+)(?:\.__init__)?\(\) missing \d+ required [^:]*: (.*)\n(?:.*\n){0,3}?  In call to configurable '\1'"
)


@contextlib.contextmanager
def in_plain_words(config: Config) -> Iterator[None]:
    """Strips gin's call stack from a message, hides secrets, and says where a refused value was bound."""
    try:
        yield
    except TraxelError as error:
        raw = str(error).partition("\n  In call to configurable")[0]
        message = hiding.Hider.of(config).in_message(raw)
        first_word = message.removeprefix("Each of ").partition(" ")[0].rpartition(".")[2]
        places = [binding.place for key, binding in config.in_force().items() if key[2] == first_word]
        where = f"{places[0]}: " if len(places) == 1 else ""
        cause = error if message == raw else None  # --debug would show it.
        raise (UsageError if isinstance(error, UsageError) else RunError)(where + message) from cause
    except (TypeError, ValueError, RuntimeError) as error:
        if missing := _MISSING_BINDING.match(str(error)):
            name, parameters = missing.groups()
            raise UsageError(
                f"{name} needs a value for {parameters}. Bind it; or if {name} is meant to be handed over "
                "uncalled, as an optimizer, a loss and a trainer are, drop the parentheses."
            ) from error
        if str(error).startswith("Required bindings"):
            raise UsageError(str(error).partition("\n")[0]) from error
        innermost = re.search(r"In call to configurable '(\w+)'", str(error))
        if innermost and f"optax.{innermost[1]}" in internals.full_names():
            raise UsageError(f"optax.{innermost[1]} refuses its bindings ({summarize(error)}).") from error
        raise
