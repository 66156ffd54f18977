"""Splits a config's text into statements. After a mistake it goes on with the next."""

import functools
import re
import tokenize
import warnings
from collections.abc import Iterator
from typing import Any

import gin

from traxel.cli.gin_config import hiding, internals
from traxel.cli.gin_config.parsing import names, typos
from traxel.cli.gin_config.problems import Problems
from traxel.errors import UsageError

_STARTS_A_STATEMENT = re.compile(r"(include|import|from) |[A-Za-z_][\w./]* *[=:]")
_PARSER_ERRORS = (SyntaxError, ValueError, TypeError, tokenize.TokenError, RecursionError, MemoryError)


class _CheckedReferences(gin.config.ParserDelegate):
    """Takes down an unknown @reference in Traxel's words, and lets the parser go on."""

    def __init__(self) -> None:
        super().__init__()
        self.unknown: list[UsageError] = []

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        try:
            names.resolve_configurable(scoped_selector.rpartition("/")[2])
        except UsageError as error:
            self.unknown.append(error)
            return None
        return super().configurable_reference(scoped_selector, evaluate)


def statements(text: str, origin: str, problems: Problems, *, has_lines: bool) -> Iterator[tuple[Any, str]]:
    """Parses a statement only when asked for it, since an import may register what the next one names."""

    def place(line_number: int) -> str:
        return f"{origin}, line {line_number}" if has_lines else origin

    lines, references = text.split("\n"), _CheckedReferences()
    hider = functools.cache(lambda: hiding.Hider([text]))
    parser, start = None, 1
    while start <= len(lines) or parser:
        while start < len(lines) and not lines[start - 1].partition("#")[0].strip():
            start += 1
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of escapes in each literal.
                parser = parser or internals.Parser(_from_line(start, lines), references)
                statement = parser.parse_statement()
        except _PARSER_ERRORS as error:
            # An open bracket shows only at the file's end, so it is blamed on its statement's first line.
            at = max(getattr(error, "lineno", None) or start, start)
            is_own_line = at <= len(lines) and lines[at - 1].strip() and not _STARTS_A_STATEMENT.match(lines[at - 1])
            at = at if is_own_line else min(start, len(lines))
            shown = hider().in_unchecked_text("\n".join(lines[min(start, at) - 1 : at])).rpartition("\n")[2].strip()
            why = hider().in_text(typos.explain(lines[at - 1].strip()[:2000]))
            problems.add(place(at), f"cannot parse `{shown:.200}`. {why}")
            later = (n for n in range(at + 1, len(lines) + 1) if _STARTS_A_STATEMENT.match(lines[n - 1]))
            parser, start, references = None, next(later, len(lines) + 1), _CheckedReferences()
            continue
        if statement is None:
            return
        yield statement, place(statement.location.line_num)
        while references.unknown:
            problems.add(place(statement.location.line_num), references.unknown.pop(0))
        start = max(parser.current_token.start[0], 1)


def _from_line(number: int, lines: list[str]) -> str:
    """The lines keep their numbers."""
    return "\n" * (number - 1) + "\n".join(lines[number - 1 :]) + "\n"
