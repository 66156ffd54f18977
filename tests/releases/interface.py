"""Compares frozen signatures and flags with today's. Each function yields (name, what happened) for each break."""

import argparse
import ast
import builtins
import inspect
from inspect import Parameter

BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def parse_signature(line):
    """Returns the dotted name, and the parameters with their defaults as text, or None where the line gives none."""
    name, bracket, rest = line.partition("(")
    if not bracket:
        return name, None
    arguments = ast.parse(f"def f({rest}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    groups = {
        Parameter.POSITIONAL_OR_KEYWORD: zip(arguments.args, defaults, strict=True),
        Parameter.VAR_POSITIONAL: [(arguments.vararg, None)] if arguments.vararg else [],
        Parameter.KEYWORD_ONLY: zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    }
    return name, [
        Parameter(argument.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for kind, pairs in groups.items()
        for argument, default in pairs
    ]


def parameters_of(function):
    """Returns those that a caller gives, with their defaults as text."""
    not_given = ("self", "parent", "name") if hasattr(function, "bind") else ("self",)  # Flax adds the last two.
    return [
        each if each.default is each.empty else each.replace(default=_as_text(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name not in not_given
    ]


def _as_text(default):
    return getattr(default, "__name__", None) or repr(default)


def find(package, name):
    """Raises AttributeError for a name that its module does not export, or its class does not have."""
    for part in name.split("."):
        if inspect.ismodule(package) and part not in package.__all__:
            raise AttributeError(name)
        package = getattr(package, part)
    return package


def python_breaks(package, lines):
    for name, parameters in map(parse_signature, lines):
        try:
            thing = find(package, name)
        except AttributeError:
            yield name, "is gone"
            continue
        if parameters is None:
            continue
        if callable(thing):
            yield from signature_breaks(name, parameters, parameters_of(thing))
        else:
            yield name, "can no longer be called"


def inheritance_breaks(package, pairs, lines):
    """A member is frozen once, under its base, so each override is checked here."""
    for name, base_name in (pair.split(": ") for pair in pairs):
        try:
            kind = find(package, name)
            base = getattr(builtins, base_name, None) or find(package, base_name)
        except AttributeError:
            continue  # That is a break of its own.
        if not issubclass(kind, base):
            yield name, f"is no longer a {base_name}"
            continue
        for line in lines:
            owner, _, member = line.partition("(")[0].rpartition(".")
            if owner == base_name and getattr(kind, member, None) != getattr(base, member, None):
                yield from python_breaks(package, [name + line.removeprefix(base_name)])


def signature_breaks(owner, old, new):
    by_name = {each.name: each for each in new if each.kind in BY_NAME}
    positions = [each.name for each in new if each.kind in BY_POSITION]
    for index, before in enumerate(old):
        name, now = f"{owner}({before.name})", by_name.get(before.name)
        if before.kind is before.VAR_POSITIONAL:
            if len(positions) != index or before.kind not in [each.kind for each in new]:
                yield name, "is gone, or has moved"
        elif now is None:
            yield name, "is gone"
        elif before.kind in BY_POSITION and positions[index : index + 1] != [before.name]:
            yield name, f"is no longer argument {index + 1}"
        elif before.default is not before.empty and now.default is now.empty:
            yield name, "is required now"
        elif before.default not in (before.empty, now.default):
            yield f"{owner}({before.name}={now.default})", f"was {before.default}"
    for now in new:
        is_added = now.kind in BY_POSITION + BY_NAME and now.name not in [each.name for each in old]
        if is_added and now.default is now.empty:
            yield f"{owner}({now.name})", "is new, and required"


def flags_of(parser, command="traxel"):
    """Returns how each command and flag is given, such as {'traxel plot --smoothing': 'one, default 0.0'}."""
    flags = {command: "command"}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                flags |= flags_of(inner, f"{command} {name}")
            continue
        count = {0: "switch", None: "one", "?": "one"}.get(action.nargs, "many")
        count = "repeatable" if isinstance(action, argparse._AppendAction) else count
        need = "required" if action.required else f"default {action.default!r}"
        for name in action.option_strings or [action.metavar]:
            flags[f"{command} {name}"] = count if count == "switch" else f"{count}, {need}"
    return flags


def flag_breaks(parser, lines):
    old, new = dict(line.split(": ") for line in lines), flags_of(parser)
    for name, before in old.items():
        if name not in new:
            yield name, "is gone"
            continue
        (old_count, _, old_need), (count, _, need) = before.partition(", "), new[name].partition(", ")
        if count != old_count or (need == "required" != old_need):
            yield name, f"was {before}, and is {new[name]}"
        elif old_need not in ("required", need):
            yield f"{name}={need.removeprefix('default ')}", f"had the {old_need}"
    for name, now in new.items():
        if name not in old and name.rpartition(" ")[0] in old and now.endswith("required"):
            yield name, "is new, and required"
