"""The configs that come with Traxel."""

import importlib.resources
from pathlib import Path


def folder() -> Path:
    return Path(str(importlib.resources.files("traxel.configs"))).resolve()


def names() -> list[str]:
    """Leaves out the `*_base` files, which only hold what others share."""
    return sorted(path.stem for path in folder().glob("*.gin") if not path.stem.endswith("_base"))


def listing() -> str:
    """Returns a line for each config: its name, its command, and the comment that it starts with."""
    lines = []
    for name in names():
        text = (folder() / f"{name}.gin").read_text(encoding="utf-8")
        command = "train-rl" if "train_rl." in text else "train"
        lines.append(f"{name:<22}{command:<10}{text.splitlines()[0].removeprefix('# ')}")
    return "\n".join(lines)
