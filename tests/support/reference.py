"""Writes the pages of docs/reference/ that follow the code, and the signatures that editors see."""

import argparse
import inspect

import traxel
from scripts.manual import public_api
from tests.support import signatures
from tests.support.runs import REPOSITORY
from traxel.cli import registry, shipped
from traxel.cli.flags import make_parser
from traxel.cli.gin_config import internals

FOLDER = REPOSITORY / "docs" / "reference"
NOTICE = "\n<!-- `python -m tests.support.reference` writes this page. -->\n"

COMMANDS = """# Commands

`traxel --version` prints the version, and every command takes `--help`. `python -m traxel` is the same program.

The exit status is 0 for a finished run, 2 for a mistake in the input, 1 for a run that failed, 130 after Ctrl-C and 143
after SIGTERM. A terminal gets a progress bar, and anything else a plain line every five seconds."""

GIN = """# gin names and shipped configs

## Names

Each of these takes the arguments of its Python namesake, but for `output_dir`, `monitor` and a callback's `loop`.
Optax's optimizers and schedules are there too, as `optax.adam` is. [Write a config](../how-to/configs.md) shows how to
bind them.

| Package | Names |
|---|---|"""

# `help` has nothing to say of an `Annotated`.
CHECKED_TYPES = {
    "Count": "The type of a setting that is a whole number from 1.",
    "Fraction": "The type of a setting from 0 to 1.",
    "NonNegative": "The type of a setting that is 0 or more.",
    "Schedulable": "The type of a setting that is a number or a schedule.",
}


def command_lines():
    yield COMMANDS
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    purposes = {action.dest: action.help for action in commands._choices_actions}
    for name, command in commands.choices.items():
        yield f"\n## traxel {name}\n\n{purposes[name][0].upper()}{purposes[name][1:]}.\n"
        yield "| Argument | Meaning |\n|---|---|"
        for action in sorted(command._actions, key=lambda action: action.dest == "debug"):
            if action.dest != "help":
                flag = action.option_strings[0] if action.option_strings else action.metavar
                yield f"| `{flag}` | {action.help.replace('<', '&lt;')} |"


def gin_lines():
    registry.register_all()
    names = sorted(name.rpartition(".")[::2] for name in internals.full_names() if name.startswith("traxel."))
    yield GIN
    for package in dict(names):
        listed = ", ".join(f"`{name}`" for home, name in names if home == package)
        yield f"| [`{package}`]({package.removeprefix('traxel.')}.md) | {listed} |"
    yield "\n## Shipped configs\n\nGive a name to `--config_file`, or `include` it in a config of your own.\n"
    yield "| Config | What it does |\n|---|---|"
    for file in sorted(shipped.folder().iterdir(), key=lambda file: file.name):
        if file.name.endswith(".gin"):
            yield f"| `{file.name.removesuffix('.gin')}` | {file.read_text().splitlines()[0].removeprefix('# ')} |"


def page_of(package):
    return "traxel.md" if package is traxel else f"{package.__name__.removeprefix('traxel.')}.md"


def python_lines(package):
    yield f"# {package.__name__}\n\n{inspect.getdoc(package)}\n"
    yield "Python's `help()` describes the arguments of each of these, as the site does below.\n"
    yield "| Name | What it is |\n|---|---|"
    for name, thing in public_api.exports_of(package).items():
        path = public_api.paths()[thing]
        page = "" if path == f"{package.__name__}.{name}" else page_of(traxel.trainer)
        summary = CHECKED_TYPES.get(name) or inspect.getdoc(thing).splitlines()[0]
        yield f"| [`{name}`]({page}#{path}) | {summary} |"
    yield f"\n::: {package.__name__}"


def pages():
    lines = {"commands.md": command_lines(), "gin.md": gin_lines()}
    lines |= {page_of(package): python_lines(package) for package in public_api.PACKAGES}
    return {FOLDER / name: "\n".join([*each, NOTICE]) for name, each in lines.items()}


def outdated():
    return [path.name for path, text in pages().items() if not path.exists() or path.read_text() != text]


if __name__ == "__main__":
    for path, text in (pages() | {signatures.PATH: signatures.stub()}).items():
        path.write_text(text)
