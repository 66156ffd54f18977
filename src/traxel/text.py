"""Makes text fit to show."""

from collections.abc import Sequence


def printable(text: object, keep: str = "") -> str:
    """Spells out what a terminal would obey, and what XML cannot hold, but for the characters in `keep`."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in str(text))


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Lays a table out for a font of fixed width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
