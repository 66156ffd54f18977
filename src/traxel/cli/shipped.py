"""The configs that come with Traxel."""

import importlib.resources
from pathlib import Path


def folder() -> Path:
    return Path(str(importlib.resources.files("traxel.configs"))).resolve()


def names() -> list[str]:
    """Leaves out the `*_base` files, which only hold what others share."""
    return sorted(path.stem for path in folder().glob("*.gin") if not path.stem.endswith("_base"))


def command_for(name: str) -> str:
    return "train-rl" if "train_rl." in _text_of(name) else "train"


def listing() -> str:
    """Returns a line for each config: its name, its command, and the comment that it starts with."""
    width = max(map(len, names())) + 2
    return "\n".join(
        f"{n:<{width}}{command_for(n):<10}{_text_of(n).splitlines()[0].removeprefix('# ')}" for n in names()
    )


def _text_of(name: str) -> str:
    return (folder() / f"{name}.gin").read_text(encoding="utf-8")
