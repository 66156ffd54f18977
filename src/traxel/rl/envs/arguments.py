"""An environment's arguments, which may hold secrets: a run stores them hidden, and no message shows them."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from traxel.errors import UsageError, summarize
from traxel.secrets import HIDDEN, hidden_names, redact, redact_text, reveal
from traxel.settings.describe import is_plain


def check_env_kwargs(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict of arguments for the environment, but is a {type(value).__name__}.")
    return dict(value)


def with_secrets(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the values that a run's files hide, or asks for them. The others stay the objects that they are."""
    hidden = {name: value for name, value in kwargs.items() if is_plain(value) and hidden_names(value, name)}
    return {**kwargs, **reveal(hidden, "The environment")}


def fail_to_make(what: str, error: Exception, fix: str, kwargs: Mapping[str, Any]) -> NoReturn:
    """Quotes the error without the secrets among the arguments. A traceback would show them, so then it has none."""
    quoted, secrets = summarize(error), sorted(_secrets_in(kwargs), key=len, reverse=True)
    for secret in secrets:
        quoted = quoted.replace(secret, HIDDEN)
    message = redact_text(f"Cannot make {what} ({quoted}). {fix}")
    cause = None if secrets or HIDDEN in message else error
    raise UsageError(message) from cause


def _secrets_in(kwargs: Mapping[str, Any]) -> Iterator[str]:
    for name, value in kwargs.items():
        shown = redact(value, name) if is_plain(value) else value
        if isinstance(shown, dict) and shown is not value:
            yield from _secrets_in(value)
        elif shown is not value and shown != value:
            yield str(value)
