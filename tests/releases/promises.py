"""What a release promised, and which of that CHANGELOG.md takes back.

A release's folder is written once, from that release, and never again. Its files end in `.txt`, so that no
formatter or linter touches them.
"""

import re
from pathlib import Path

from tests.support.runs import REPOSITORY

VERSION = "0.1.0"
RELEASE = Path(__file__).parent / VERSION


def frozen(name):
    """Returns the lines of one of the release's lists, without comments."""
    return [line for line in (RELEASE / f"{name}.txt").read_text().splitlines() if line and not line.startswith("#")]


def listed_breaks(changelog):
    """Returns the names under `Breaks:` in the entries since the release that also give a gain and an upgrade step."""
    names = set()
    for entry in entries_under("Changed", changelog):
        fields = fields_of(entry)
        if fields.get("Gain") and fields.get("Upgrade"):
            names.update(re.findall("`([^`]+)`", fields.get("Breaks", "")))
    return names


def entries_under(heading, changelog):
    since_the_release = re.split(rf"^## {re.escape(VERSION)}\b", changelog, flags=re.MULTILINE)[0]
    sections = re.findall(rf"^### {heading}\n(.*?)(?=^#{{1,3}} |\Z)", since_the_release, re.MULTILINE | re.DOTALL)
    return [
        entry for text in sections for entry in re.split("^- ", re.sub("(?m)^#.*", "", text), flags=re.MULTILINE)[1:]
    ]


def fields_of(entry):
    items = (item.partition(":") for item in re.split("^  - ", entry, flags=re.MULTILINE)[1:])
    return {name: " ".join(text.split()) for name, _, text in items}


def unlisted(breaks):
    listed = listed_breaks((REPOSITORY / "CHANGELOG.md").read_text())
    return [name for name in breaks if name not in listed]


def assert_kept(breaks):
    """Takes what became of each broken promise, by the name under which the changelog would list it."""
    lines = "".join(f"\n  `{name}`: {breaks[name]}" for name in unlisted(breaks))
    assert not lines, f"{VERSION} promised these. Restore each, or list it in CHANGELOG.md under `Breaks:`.{lines}"
