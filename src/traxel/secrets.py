"""Keeps keys, tokens and passwords out of what a run writes and prints."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from traxel.errors import UsageError

HIDDEN = "<hidden>"

_ALWAYS = frozenset(["secret", "secrets", "password", "passwords", "passwd", "passphrase"])
_AS_LAST_WORD = frozenset(
    """key token apikey accesskey authtoken pwd auth authorization bearer cookie credential credentials sig
    signature""".split()  # noqa: SIM905
)
# `obs_key` names an entry of a dict, and `pad_token` is a part of a vocabulary.
_HARMLESS_KINDS = frozenset(
    """action bos cls end eos goal image info input inputs label labels mask obs observation pad prng random reward
    rng sep sort start state stop target targets text unk weight weights""".split()  # noqa: SIM905
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A password may hold a slash or an at sign. Over HTTP, a lone user name is usually a token.
_CREDENTIALS = re.compile(
    r"""(?<=://)[^\s/:@'"]*:(?!\d+/)[^\s'"]*(?=@)|(?:(?<=http://)|(?<=https://))[^\s/@'"]+(?=@)"""
)
_NAMED_VALUE = re.compile(r"""(?<![\w-])(?P<name>[\w-]+)(?:=|['"]: ?)""")
_VALUE = re.compile(r"""b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|[\[({][^\])}]*[\])}]|[^\s&;,'")\]}]+""")
_NOT_TEXT = re.compile(r"None|True|False|[-+.\de]{1,12}")


def is_secret(name: Any) -> bool:
    """Goes by the words of the name's last part, so `MyEnv.apiKey` is one and `n_tokens` is not."""
    words = _words(name)
    if _ALWAYS.intersection(words) or words[-3:] == ["access", "key", "id"] or words[-2:] == ["api", "keys"]:
        return True
    return bool(words) and words[-1] in _AS_LAST_WORD and not _HARMLESS_KINDS.intersection(words[-2:-1])


def redact(value: Any, name: Any = "") -> Any:
    """Returns plain data with `HIDDEN` for each value under a secret name, and for each URL's credentials."""
    if is_secret(name) and _can_be_secret(value, name):
        return HIDDEN
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, Mapping):
        return {key: redact(item, key) for key, item in value.items()}
    return type(value)(map(redact, value)) if type(value) in (list, tuple) else value


def redact_text(text: str) -> str:
    """Hides the credentials of URLs, and the values in `api_key=...` and `'api_key': ...`."""
    text, pieces, end = _CREDENTIALS.sub(HIDDEN, text), [], 0
    for named in _NAMED_VALUE.finditer(text):
        value = named.start() >= end and is_secret(named["name"]) and _VALUE.match(text, named.end())
        if value and not (_NOT_TEXT.fullmatch(value[0]) and not _is_password(named["name"], value[0])):
            pieces += [text[end : value.start()], repr(HIDDEN) if value[0][-1] in "'\"])}" else HIDDEN]
            end = value.end()
    return "".join(pieces) + text[end:]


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


def _is_password(name: Any, text: str) -> bool:
    return text not in ("None", "True", "False") and bool(_ALWAYS.intersection(_words(name)))


def _can_be_secret(value: Any, name: Any) -> bool:
    """A number under `key` or `token` is a seed or an index."""
    if value is None or isinstance(value, int | float):
        return _is_password(name, repr(value))
    return not (isinstance(value, str) and not value)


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
