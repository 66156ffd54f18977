"""Follows a tutorial as a reader would. `python -m tests.support.tutorials [NAME ...]` renews its output and pictures.

A code block with a `title` is added to that file, an `sh` block is run, and a `text` block shows lines that it printed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.runs import REPOSITORY, python_environment

PAGES = {path.stem: path for path in sorted(REPOSITORY.glob("docs/tutorials/*.md"))}
PAGES["troubleshooting"] = REPOSITORY / "docs" / "how-to" / "troubleshooting.md"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def follow(name, cwd, **variables):
    """Returns the page, with the numbers that this run printed in place of those that it shows."""
    environment = python_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", **variables)
    page, printed = PAGES[name].read_text(), ""
    if "`examples` folder" in page:
        shutil.copytree(REPOSITORY / "examples", cwd / "examples")

    def take(block):
        nonlocal printed
        language, title, text = block.groups()
        if title:
            with (cwd / title).open("a") as file:
                file.write(text)
        elif language == "sh":
            merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            result = subprocess.run(["bash", "-euc", text], cwd=cwd, env=environment, **merged)
            printed = result.stdout
            assert result.returncode == 0, printed
            assert "warning" in page or "warning" not in printed.lower(), printed
        elif language == "text":
            return f"```text\n{as_printed(text, printed)}```"
        return block[0]

    return BLOCK.sub(take, page)


def as_printed(shown, printed):
    """Finds the shown lines among the printed ones, in order. Numbers vary between machines, and `...` is a gap."""
    lines, found = iter(printed.splitlines()), []
    for line in shown.splitlines():
        match = line if line == "..." else next((each for each in lines if wording(each) == wording(line)), None)
        assert match is not None, f"The tutorial shows {line!r}, but the command printed:\n{printed}"
        found.append(match.rstrip())
    return "".join(f"{line}\n" for line in found)


def wording(line):
    return re.findall(r"[^\W\d]+", re.sub(r"\de[-+]\d", "", line))


def pictures_of(page):
    return re.findall(r"!\[.*?\]\(images/(.+?)\)", page)


if __name__ == "__main__":
    for name in sys.argv[1:] or PAGES:
        with tempfile.TemporaryDirectory() as scratch:
            start = time.monotonic()
            page = follow(name, Path(scratch), JAX_COMPILATION_CACHE_DIR=f"{scratch}/cache")
            print(f"{name} took {time.monotonic() - start:.0f} s.")
            PAGES[name].write_text(page)
            for picture in pictures_of(page):
                shutil.copyfile(Path(scratch, picture), PAGES[name].parent / "images" / picture)
