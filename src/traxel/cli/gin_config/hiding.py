"""Takes secrets out of gin's text, and gets them back by name. `traxel.secrets` says what a secret is."""

import ast
import collections
import dataclasses
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn, Self

from traxel import secrets
from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import Binding, Config, Key, is_macro
from traxel.cli.gin_config.problems import Problems
from traxel.errors import UsageError
from traxel.secrets import HIDDEN

# Python's own tokenizer stops at the first mistake, and a line that is shown in an error has one.
_TOKEN = re.compile(
    r"""(?P<string>(?<!\w)[bBrRuU]{0,2}(?:'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"
        |'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"))
    |(?P<comment>\#[^\n]*)
    |(?P<space>[^\S\n]+|\\\n)
    |(?P<word>[\w+.-]{1,30}://[^\s'"]*|[^\s,()\[\]{}'"=:]+)
    |.""",
    re.VERBOSE | re.DOTALL,
)
_MACRO = re.compile(r"%[\w./]+")
_NAME = re.compile(r"[\w-]+")
_IS_A_KEY = re.compile(r"\s*:")
_SHORTEST_TELLING_SECRET = 6


class Hider:
    """Knows the secrets of some texts. A macro is one if a secret refers to it, whatever its own name."""

    def __init__(self, texts: Collection[str]) -> None:
        self._values: set[str] = set()
        self._macros: dict[str, str] = {}  # The secret's name for each that is one.
        self._referred_to: dict[str, set[str]] = collections.defaultdict(set)
        for text in texts:
            self.in_text(text)
        waiting = list(self._macros)
        while waiting:
            macro = waiting.pop()
            new = self._referred_to[macro] - self._macros.keys()
            self._macros |= dict.fromkeys(new, self._macros[macro])
            waiting += new
        for text in texts if self._macros else ():  # Now their values are found too.
            self.in_text(text)

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls([f"{binding.name} = {binding.value!r}" for binding in config.bindings])

    def in_message(self, message: str) -> str:
        """Any code may have quoted a value in it."""
        for value in sorted(self._values, key=len, reverse=True):
            message = message.replace(value, HIDDEN) if len(value) >= _SHORTEST_TELLING_SECRET else message
        return message

    def in_unchecked_text(self, text: str) -> str:
        """A stray quote can make a value look like anything, so this stops at the first secret's name."""
        first = next((word for word in _NAME.finditer(text) if secrets.is_secret(word[0])), None)
        return self.in_text(text[: first.end()]) + "..." if first else self.in_text(text)

    def in_text(self, text: str) -> str:
        """Leaves all else as it is."""
        pieces, depth, previous, bound = [], 0, "", ""
        secret, secret_depth = "", 0  # The name whose value is being read, and how deep in brackets that stands.
        for token in _TOKEN.finditer(text):
            piece, kind = token[0], token.lastgroup
            depth = max(depth + (piece in ("(", "[", "{")) - (piece in (")", "]", "}")), 0)
            if depth < secret_depth or (piece == "," and depth == secret_depth > 0) or (piece == "\n" and not depth):
                secret, secret_depth = "", 0
            if piece in ("=", ":") and not secret:
                bound = bound if depth else previous
                secret = previous if secrets.is_secret(previous) else "" if depth else self._macros.get(previous, "")
                secret_depth = depth if secret else 0
            elif kind == "comment":
                hashes = len(piece) - len(piece.lstrip("# "))
                words = self.in_text(piece[hashes:].replace("#", "\0")).replace("\0", "#")
                piece = piece[:hashes] + self.in_message(words)
            elif _MACRO.fullmatch(piece):
                self._referred_to[bound].add(piece[1:])
                self._macros |= {piece[1:]: secret} if secret else {}
            elif kind == "string" or (kind == "word" and not piece.startswith("@") and piece.strip(".")):
                is_key = kind == "string" and _IS_A_KEY.match(text, token.end())
                piece = self._hide_value(piece, "" if is_key else secret, is_bare=kind == "word")
            if kind != "space":
                previous = token[0].strip("'\"") if kind in ("string", "word") else ""
            pieces.append(piece)
        return "".join(pieces)

    def _hide_value(self, piece: str, name: str, is_bare: bool) -> str:
        if not name and "=" not in piece and ":" not in piece:
            return piece
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(piece)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            value = piece
        if (shown := secrets.redact(value, name)) == value:
            return piece
        self._values.add(str(value))
        return shown if is_bare and value is piece else repr(shown)


def in_bindings(bindings: Mapping[str, str]) -> dict[str, str]:
    lines = {name: f"{name} = {text}" for name, text in bindings.items()}
    hider = Hider(lines.values())
    return {name: hider.in_text(line).partition(" = ")[2] for name, line in lines.items()}


def variables_for(bindings: Iterable[Binding], shown: Mapping[str, str]) -> list[str]:
    """Returns the environment variables from which `reveal` would fill in what `in_bindings` returned."""
    hidden = [(b.key, internals.parse_value(text)) for b in bindings if HIDDEN in (text := shown[b.name])]
    names = [name for key, value in hidden for name in secrets.hidden_names(value, _own_name(key))]
    return list(dict.fromkeys(map(secrets.variable_for, names)))


@dataclasses.dataclass(frozen=True, repr=False)
class _Missing:
    """A value with a secret that nobody has given. gin copies a value to use it, so only a use is refused."""

    value: Any
    request: str

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise UsageError(self.request)

    def __repr__(self) -> str:
        return repr(self.value)


def reveal(config: Config) -> None:
    """Fills in hidden values from their environment variables."""
    values: dict[Key, Any] = {}
    for key, binding in config.in_force().items():
        if secrets.hidden_names(binding.value):
            try:
                values[key] = secrets.reveal(binding.value, f"{binding.place}: {binding.name}", _own_name(key))
            except UsageError as error:
                values[key] = _Missing(binding.value, str(error))
    config.amend(values)


def require(config: Config, is_needed: Callable[[Key], bool]) -> None:
    """Asks at once for all the secrets that are still missing."""
    problems = Problems()
    for key, value in config.values().items():
        if isinstance(value, _Missing) and is_needed(key):
            problems.add("", value.request)
    problems.raise_any()


def _own_name(key: Key) -> str:
    return key[0] if is_macro(key) else key[2]
