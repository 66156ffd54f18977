"""Makes a page of each file that the manual links to outside docs/, so a link works on the site and in a clone."""

import os
import re
import sys
from pathlib import Path

from mkdocs.structure.files import File

REPOSITORY = Path(__file__).resolve().parents[2]
DOCS = REPOSITORY / "docs"
OUTSIDE = [REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("examples/*.py")), REPOSITORY / "examples/slurm.sh"]


def on_config(_):
    sys.path.append(str(REPOSITORY))  # For the extension that mkdocs.yml names.


def uri_of(path):
    return path.relative_to(REPOSITORY).with_suffix(".md").as_posix()


def on_files(files, config):
    for path in OUTSIDE:
        text = path.read_text()
        if path.suffix == ".md":
            page = text.replace("\n  - ", "\n    - ")  # Python-Markdown nests a list only at four spaces.
        else:
            page = f"# {path.name}\n\n```{path.suffix[1:]}\n{text}```\n"
        files.append(File.generated(config, uri_of(path), content=page))


def on_page_markdown(markdown, page, **_):
    folder = (DOCS / page.file.src_uri).parent

    def retarget(link):
        path = (folder / link[1]).resolve()
        return f"]({os.path.relpath(DOCS / uri_of(path), folder)}" if path in OUTSIDE else link[0]

    return re.sub(r"\]\((\.\./[^)#]+)", retarget, markdown)
