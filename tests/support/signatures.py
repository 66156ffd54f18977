"""Writes the stub from which editors and type checkers learn the flat keywords."""

import collections.abc
import inspect
import pathlib
import re
import types
import typing

import traxel
from tests.support.runs import REPOSITORY

PATH = REPOSITORY / "src" / "traxel" / "settings" / "signatures.pyi"
HEADER = "# Written from the settings' dataclasses by `python -m tests.support.reference`. Do not edit.\n"

# Where a check takes more than the type that it stores, and no rule of `type_text` says so.
ACCEPTED = {"init_prefixes": "str | Sequence[str] | Mapping[str, str] | None"}


def flat_functions():
    """Returns each public function that has flat settings, by its name in the stub."""
    packages = [traxel, *filter(inspect.ismodule, (getattr(traxel, name) for name in traxel.__all__))]
    public = {name: getattr(package, name) for package in packages for name in package.__all__}
    members = {
        name if member == "__init__" else f"{name}_{member}": function
        for name, kind in public.items()
        if inspect.isclass(kind)
        for member, function in vars(kind).items()
    }
    functions = {name: each for name, each in (public | members).items() if inspect.isfunction(each)}
    unwrapped = {name: inspect.unwrap(functions[name]) for name in sorted(functions)}
    return {name: each for name, each in unwrapped.items() if each.__code__.co_name == "with_flat_settings"}


def type_text(hint):
    """Returns what a caller may give for a setting that is stored as `hint`."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint in (None, types.NoneType, ..., typing.Any):
        return {...: "...", typing.Any: "Any"}.get(hint, "None")
    if isinstance(hint, list):
        return f"[{', '.join(map(type_text, hint))}]"
    if origin is typing.Annotated:
        return type_text(parts[0])
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(type_text, parts))
    if origin is tuple and parts[1:] == (...,):
        return f"{type_text(parts[0])} | Sequence[{type_text(parts[0])}]"
    if origin:
        wider = {dict: collections.abc.Mapping, list: collections.abc.Sequence}.get(origin, origin)
        return f"{type_text(wider)}[{', '.join(map(type_text, parts))}]"
    if hint is pathlib.Path:
        return "str | os.PathLike[str]"
    if hint.__module__.startswith("jax"):  # Users write a schedule or a loss for whichever array type they like.
        return "Any"
    return hint.__name__ if hint.__module__ in ("builtins", "collections.abc") else f"{hint.__module__}.{hint.__name__}"


def parameter_text(parameter):
    if parameter.name == "self":
        return "self: Any"
    default = parameter.default
    shown = repr(default) if type(default) in (bool, int, float, types.NoneType) else "..."
    shown = f'"{default}"' if type(default) is str else shown
    hint = ACCEPTED.get(parameter.name) or type_text(parameter.annotation)
    return f"{parameter.name}: {hint}" + ("" if default is parameter.empty else f" = {shown}")


def definition(name, function):
    signature, lines = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in lines:
            lines.append("*")
        lines.append(parameter_text(parameter))
    listed = "".join(f"    {line},\n" for line in lines)
    return f"def {name}(\n{listed}) -> {type_text(signature.return_annotation)}: ...\n"


def stub():
    body = "".join(definition(name, function) for name, function in flat_functions().items())
    modules = sorted(set(re.findall(r"\b(traxel(?:\.\w+)+)\.\w+", body)))
    abstract = ", ".join(name for name in sorted(collections.abc.__all__) if re.search(rf"(?<![\w.]){name}\[", body))
    imports = ["import os", f"from collections.abc import {abstract}", "from typing import Any", ""]
    imports += [f"import {module}" for module in modules]
    return f"{HEADER}# ruff: noqa: E501, N802\n# fmt: off\n\n" + "\n".join(imports) + f"\n\n{body}"
