"""Keeps keys, tokens and passwords out of what a run writes and prints."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from traxel.errors import UsageError

HIDDEN = "<hidden>"

_ANYWHERE = re.compile(
    r"secret|passw(or)?d|passphrase|(api|access|auth|private|license)_?(key|token)|(bearer|refresh|session)_?token"
)
_AS_LAST_WORD = re.compile(r"key|token|pass|pwd|auth|authorization|bearer|cookie|credentials?|sig|signature")
_SERVICES = re.compile(
    r"anthropic|aws|azure|comet|db|gcp|github|gitlab|google|hf|hub|mlflow|neptune|openai|slack|wandb"
)
# Under `camera_key` or `pad_token`, such a value names an entry of a dict or is a part of a vocabulary.
_PLAIN_WORD = re.compile(
    r"""['"]?([a-z]{1,14}([_./ ][a-z]{1,14}){0,3}([_./]\d)?|[A-Z][a-z]{0,13}|</?\|?\w+\|?>|\[\w+\])['"]?"""
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A password may hold a slash or an at sign. On the web, a lone user name is usually a token.
_CREDENTIALS = re.compile(
    r"""(?<=://)[^\s/:@'"]*:(?!\d+/)[^\s'"]*(?=@)|(?:(?<=http://)|(?<=https://)|(?<=wss://))[^\s/@'"]+(?=@)"""
    r"""|(?<=Bearer )[^\s'"]+"""
)
_NAMED_VALUE = re.compile(r"""(?<![\w-])(?P<name>[\w-]+)(?:=|['"]: ?)""")
_VALUE = re.compile(r"""b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|[\[({][^\])}]*[\])}]|[^\s&;,'")\]}]+""")
_NOT_TEXT = re.compile(r"None|True|False|[-+.\de]{1,12}")


def is_secret(name: Any) -> bool:
    """Whether a secret may lie under the name. It goes by the last part's words: `MyEnv.apiKey`, but not `n_tokens`."""
    words = _words(name)
    is_a_rate = words[-2:-1] == ["per"]
    return bool(_ANYWHERE.search("_".join(words)) or (words and _AS_LAST_WORD.fullmatch(words[-1]) and not is_a_rate))


def redact(value: Any, name: Any = "") -> Any:
    """Returns plain data with `HIDDEN` for each value under a secret name, and for each URL's credentials."""
    if type(value) in (list, tuple):
        # In a pair or a command line, a value follows its name.
        labels = [name if is_secret(name) else before if _is_label(before) else "" for before in ("", *value)]
        return type(value)(map(redact, value, labels))
    if is_secret(name) and _can_be_secret(value, name):
        return HIDDEN
    if isinstance(value, Mapping):
        return {key: redact(item, key) for key, item in value.items()}
    return redact_text(value) if isinstance(value, str) else value


def redact_text(text: str) -> str:
    """Hides the credentials of URLs, and the values in `api_key=...` and `'api_key': ...`."""
    text, pieces, end = _CREDENTIALS.sub(HIDDEN, text), [], 0
    for named in _NAMED_VALUE.finditer(text):
        value = named.start() >= end and is_secret(named["name"]) and _VALUE.match(text, named.end())
        if value and _is_secret_text(named["name"], value[0]):
            pieces += [text[end : value.start()], repr(HIDDEN) if value[0][-1] in "'\"])}" else HIDDEN]
            end = value.end()
    return "".join(pieces) + text[end:]


def redact_binding(name: str, text: str) -> str:
    """Returns the text of a setting's value, hidden as it would be after `name=`."""
    return redact_text(f"{name.rpartition('.')[2]}={text}").partition("=")[2]


def hidden_names(value: Any, name: Any = "") -> list[str]:
    """Returns the names under which redacted data lacks a value."""
    return list(dict.fromkeys(_hidden_names(value, str(name))))


def variable_for(name: str) -> str:
    """Returns the environment variable that supplies a hidden value."""
    return "TRAXEL_SECRET_" + re.sub(r"\W", "_", name.rpartition(".")[2]).upper()


def reveal(value: Any, purpose: str, name: Any = "") -> Any:
    """Returns redacted data with each hidden value, or each whole URL, taken from its environment variable.

    Args:
      value: What `redact` returned.
      purpose: What needs the values, as the start of a sentence.
      name: The name of `value` itself.
    """
    if missing := [each for each in hidden_names(value, name) if variable_for(each) not in os.environ]:
        raise UsageError(
            f"{purpose} needs {' and '.join(missing)}, which a run does not store, since its folder may be shared. "
            f"Give the value again, or set the environment variable {' and '.join(map(variable_for, missing))}."
        )
    return _revealed(value, str(name))


def _words(name: Any) -> list[str]:
    return [word.lower() for word in _WORD.findall(str(name).rpartition(".")[2])]


def _is_label(item: Any) -> bool:
    """A bare `key` in a list is more likely a column's name."""
    is_name = isinstance(item, str) and re.fullmatch(r"-*[A-Za-z_-]+", item) is not None
    return is_name and item not in ("key", "token", "secret", "pass") and is_secret(item)


def _is_password(name: Any, text: str) -> bool:
    """Only a password can be a number: `secret_length` is none."""
    return text not in ("None", "True", "False") and "".join(_words(name)).endswith(("password", "passwd", "secret"))


def _is_secret_text(name: Any, text: str) -> bool:
    """A number under `key` or `token` is a seed or an index, and a plain word under `camera_key` is no credential."""
    if _NOT_TEXT.fullmatch(text):
        return _is_password(name, text)
    *kind, last = _words(name)
    is_vague = bool(kind) and last in ("key", "token", "pass", "signature") and not _SERVICES.fullmatch(kind[-1])
    return not (
        is_vague
        and not _ANYWHERE.search(f"{'_'.join([*kind, last])} {text}")
        and HIDDEN not in text
        and _PLAIN_WORD.fullmatch(text)
    )


def _can_be_secret(value: Any, name: Any) -> bool:
    if isinstance(value, str | int | float | None):
        return value != "" and _is_secret_text(name, repr(value))
    return True


def _hidden_names(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, str) and HIDDEN in value:
        yield name
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _hidden_names(item, str(key))
    elif type(value) in (list, tuple):
        for index, item in enumerate(value):
            yield from _hidden_names(item, f"{name}_{index}")


def _revealed(value: Any, name: str) -> Any:
    if isinstance(value, str) and HIDDEN in value:
        return os.environ[variable_for(name)]
    if isinstance(value, Mapping):
        return {key: _revealed(item, str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_revealed(item, f"{name}_{index}") for index, item in enumerate(value))
    return value
