"""Writes docs/reference.md, and the signatures that editors see, from the code."""

import argparse
import dataclasses
import functools
import inspect

import traxel
from tests.support import signatures
from tests.support.runs import REPOSITORY
from traxel.cli import registry
from traxel.cli.flags import make_parser
from traxel.cli.gin_config import internals

INTRODUCTION = """# Reference

Every command, flag, gin name and public Python name. A program that keeps to these, and to the attributes that
the other pages name, goes on working in later releases. Anything else may change. Those pages explain each setting.
"""
NOT_MADE_BY_USERS = (
    "Policy",
    "Problem",
    "RLSettings",
    "ReplaySettings",
    "Settings",
    "TrainedModel",
    "TrainedWorldModel",
)
FOR_TRAXEL_ALONE = {
    "ActorAndCritics": ["spec", "frozen_towers", "infer", "seeded_towers", "is_stock", "check_batch_fits", "unroll"],
    "Controlled": ["key"],
    "History": ["from_dict", "to_dict"],
    "Metric": ["curve"],
    "Pipeline": ["choices"],
    "PolicyBasedTrainer": ["next_fused_call"],
    "Trainer": ["train_loop"],
    "PolicyAndValue": ["spec", "frozen_towers", "infer", "prepare", "seeded_towers"],
    "TrainedModel": ["measure"],
}
PACKAGES = [traxel, *(each for name in traxel.__all__ if inspect.ismodule(each := getattr(traxel, name)))]


def default_text(value):
    return f"@{value.__name__}" if callable(value) else repr(value)


def signature_of(function):
    parts = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        is_bookkeeping = each.name in ("self", "cls") or (each.name in ("parent", "name") and hasattr(function, "bind"))
        if not is_bookkeeping:
            star = "*" * (each.kind is each.VAR_POSITIONAL)
            parts.append(star + each.name + ("" if each.default is each.empty else f"={default_text(each.default)}"))
    return f"({', '.join(parts)})"


def members_of(kind, listed):
    """Yields the public methods and properties that come from Traxel, but for those of a base that is `listed`."""
    bases = [base for base in kind.__mro__[1:] if base in listed]
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name in sorted(set(dir(kind)) - fields):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        is_own = owner.__module__.startswith("traxel") and not any(hasattr(base, name) for base in bases)
        if name.startswith("_") or not is_own or name in FOR_TRAXEL_ALONE.get(kind.__name__, ()):
            continue
        if isinstance(vars(owner)[name], property | functools.cached_property):
            yield name
        elif inspect.isroutine(member := getattr(kind, name)):
            yield name + signature_of(member)


def is_network(thing):
    return thing.__module__.startswith("traxel.models") and hasattr(thing, "bind")


def python_lines():
    listed = [getattr(package, name) for package in PACKAGES for name in package.__all__]
    for package in PACKAGES:
        yield f"\n### {package.__name__}\n"
        for name in package.__all__:
            thing = getattr(package, name)
            is_class = inspect.isclass(thing)
            is_made_by_users = name not in NOT_MADE_BY_USERS and not (is_class and issubclass(thing, Exception))
            has_signature = (is_class or inspect.isfunction(thing)) and is_made_by_users
            yield f"- `{name}{signature_of(thing) if has_signature else ''}`"
            if is_class and not is_network(thing):
                yield from (f"  - `{member}`" for member in members_of(thing, listed))


def flag_lines():
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    purposes = {action.dest: action.help for action in commands._choices_actions}
    for name, command in commands.choices.items():
        yield f"\n### traxel {name}\n\n{purposes[name][0].upper()}{purposes[name][1:]}."
        if actions := [action for action in command._actions if action.dest != "help"]:
            yield "\n| Argument | Meaning |\n|---|---|"
        for action in actions:
            yield f"| `{action.option_strings[0] if action.option_strings else action.metavar}` | {action.help} |"


def gin_lines():
    registry.register_all()
    names = sorted(name.rpartition(".")[::2] for name in internals.full_names() if name.startswith("traxel."))
    yield "Each takes the parameters of its Python namesake, but for `output_dir`, `monitor` and a callback's `loop`."
    yield "Optax's optimizers and schedules are there too, as `optax.adam` is.\n\n| Package | Names |\n|---|---|"
    for package in dict(names):
        yield f"| `{package}` | {', '.join(f'`{name}`' for home, name in names if home == package)} |"


def page():
    commands = "## Commands\n\n`traxel --version` prints the version, and every command takes `--help`."
    sections = [commands, *flag_lines(), "\n## gin names\n", *gin_lines(), "\n## Python", *python_lines()]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    (REPOSITORY / "docs" / "reference.md").write_text(page() + "\n")
    signatures.PATH.write_text(signatures.stub())
