"""Reads the user's modules for what gin keeps no record of: what they query, and what they have yet to call."""

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gin import config_parser

from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import Config, Key, is_macro, is_users_own

_REGISTRARS = ("configurable", "external_configurable", "register")


class UserCode:
    """The modules that a config leads to. Where their source leaves room for doubt, a binding counts as in use."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._parsed = functools.cache(_parsed)

    def may_query(self, key: Key) -> bool:
        """Whether `gin.query_parameter` or `gin.get_bindings` may be asked for it."""
        queries = self._queries
        return key in queries or (*key[:2], "") in queries or (is_macro(key) and None in queries)

    def may_call(self, configurable: str) -> bool:
        wrapped, wrapper = internals.wrapped_and_wrapper(configurable)
        aliases = {name for module in self._modules for name, value in vars(module).items() if value is wrapper}
        fetched = [_key_of(f"{text}.")[1] for text in self._arguments("get_configurable") if text]
        return configurable in fetched or any(map(self._uses, {wrapped.__name__, *aliases}))

    def may_enter(self, scope: str) -> bool:
        return None in self._arguments("config_scope") or all(map(self.mentions, scope.split("/")))

    def mentions(self, name: str) -> bool:
        """Whether it is written in quotes, or as a parameter."""
        return any(
            (isinstance(node, ast.arg) and node.arg == name)
            or (isinstance(node, ast.Constant) and name in str(node.value).split("/"))
            for node in self._nodes_near(name)
        )

    @functools.cached_property
    def _modules(self) -> list[ModuleType]:
        """Those that it names, and what they import in turn, short of libraries that know nothing of gin."""
        named = set(map(internals.module_of, self._config.imports))
        for key, value in self._config.values().items():
            if is_users_own(key[1]):
                named.add(internals.wrapped_and_wrapper(key[1])[0].__module__)
            if isinstance(value, str) and ":" in value:
                named.add(value.partition(":")[0])
        packages = {name.partition(".")[0] for name in named}
        found: dict[str, ModuleType] = {}
        waiting = [*named, *packages]
        while waiting:
            name = waiting.pop()
            if name not in found and sys.modules.get(name) and _may_be_users(sys.modules[name], packages):
                found[name] = sys.modules[name]
                waiting += _modules_used_by(found[name])
        return list(found.values())

    @functools.cached_property
    def _sources(self) -> list[str]:
        return list(map(_source_of, self._modules))

    @functools.cached_property
    def _queries(self) -> set[Key | None]:
        texts = [
            *self._arguments("query_parameter"),
            *(text and f"{text}." for text in self._arguments("get_bindings")),
        ]
        return {_key_of(text) if text else None for text in texts}

    def _nodes_near(self, word: str) -> list[ast.AST]:
        """A package may be large, so only the modules with the word in them are parsed."""
        return [node for source in self._sources if word in source for node in self._parsed(source)]

    def _uses(self, name: str) -> bool:
        """To register a function is not to use it."""
        nodes = self._nodes_near(name)
        calls = [node for node in nodes if isinstance(node, ast.Call) and _name(node.func) in _REGISTRARS]
        registered = {argument for call in calls for argument in call.args}
        return any(_name(node) == name and node not in registered for node in nodes)

    def _arguments(self, function: str) -> list[str | None]:
        """Returns the text that each use of one of gin's functions gives it, or None where that is worked out."""
        nodes = self._nodes_near(function)
        literal: dict[ast.AST, str] = {
            node.func: str(node.args[0].value)
            for node in nodes
            if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant)
        }
        names = {function, *(node.asname for node in nodes if isinstance(node, ast.alias) and node.name == function)}
        return [literal.get(node) for node in nodes if _name(node) in names]


def reads_its_kwargs(configurable: str) -> bool:
    parameters = internals.parameters_of(configurable).values()
    names = {parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD}
    source = _source_of(internals.constructor_of(configurable))
    return not (nodes := _parsed(textwrap.dedent(source))) or any(_name(node) in names for node in nodes)


def _may_be_users(module: ModuleType, packages: set[str]) -> bool:
    package, file = module.__name__.partition(".")[0], vars(module).get("__file__")
    if package in ("gin", "traxel") or not file:
        return False
    is_library = package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
    return package in packages or "gin" in vars(module) or not is_library


def _modules_used_by(module: ModuleType) -> Iterator[str]:
    for value in vars(module).values():
        if inspect.ismodule(value):
            yield value.__name__
        elif inspect.isfunction(value) or inspect.isclass(value):
            yield value.__module__


def _source_of(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def _parsed(source: str) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return list(ast.walk(ast.parse(source)))[1:]
    return []


def _name(node: ast.AST) -> str:
    """Returns the variable or attribute that the node reads, if it reads one."""
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        return node.id if isinstance(node, ast.Name) else node.attr
    return ""


def _key_of(text: str) -> Key:
    with contextlib.suppress(ValueError):
        scope, selector, parameter = config_parser.parse_binding_key(text)
        for configurable in internals.matching_names(selector):
            return scope, configurable, parameter
    return "", "", text
