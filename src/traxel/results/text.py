"""Makes text from a run's files fit to show."""


def printable(text: object, keep: str = "") -> str:
    """Spells out what a terminal would obey, and what XML cannot hold, but for the characters in `keep`."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in str(text))
