"""Completes docstrings, so that each argument is described once and `help` still shows them all."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from traxel.settings.checks import Settings
from traxel.settings.flat import groups_of

Documented = TypeVar("Documented", bound=Callable[..., Any])

_SECTION = re.compile(r"^(?:Args|Attributes):\n((?:  .*\n?)+)\n?", re.MULTILINE)
_ENTRY = re.compile(r"^  \**(\w+)(?: \((.*?)\))?: (.*(?:\n    .*)*)", re.MULTILINE)
_SCHEDULE = "Callable[[Float[Array, '']], Any] | Controlled"
_STARS: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class Argument(NamedTuple):
    """One parameter, as the manual shows it.

    Attributes:
      type: The docstring's, in `name (type): ...`, or else the annotation.
      default: None if the argument is required.
      description: Empty if there is none.
      group: The summary line of the group of settings that it belongs to, if any.
    """

    name: str
    type: str
    default: str | None
    description: str
    group: str | None = None


class _Written(NamedTuple):
    """A docstring as it was written, and the (type, description) of each name that it or its sources describe."""

    text: str
    entries: dict[str, tuple[str, str]]


class _ShortSignature(inspect.Signature):
    """Prints the settings as `**settings`, where `help` would begin with a line of thousands of characters."""

    def __str__(self) -> str:
        shown = [each for each in self.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        texts = [each.name + ("" if each.default is each.empty else f"={_default_text(each)}") for each in shown]
        return f"({', '.join([*texts, '**settings'])})"


_completed: dict[Any, _Written] = {}


def documented(*sources: Any) -> Callable[[Documented], Documented]:
    """Lists every argument in the docstring of a function or class, with its type and default.

    A description comes from the first that has one: the docstring itself, its groups of settings, the class's bases,
    and `sources`, which are functions, classes or the text of an `Args:` section.
    """

    def complete(target: Documented) -> Documented:
        if target.__doc__:  # `python -OO` strips docstrings.
            bases = [base for owner in [*_groups(target), target] for base in getattr(owner, "__mro__", ())]
            entries: dict[str, tuple[str, str]] = {}
            for source in reversed([target, *bases, *sources]):
                entries |= _written(source).entries
            _completed[target] = _Written(_written(target).text, entries)
            text, arguments = documentation_of(target)
            target.__doc__ = "\n\n".join([text, *_sections(arguments)])
            if _groups(target):
                flat = _function_of(target)
                flat.__signature__ = _ShortSignature(
                    flat.__signature__.parameters.values(), return_annotation=flat.__signature__.return_annotation
                )
        return target

    return complete


def documented_methods(*sources: Any) -> Callable[[Documented], Documented]:
    """Applies `documented` to each public method of a class."""

    def complete(target: Documented) -> Documented:
        for name, method in vars(target).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                documented(*sources)(method)
        return target

    return complete


def documentation_of(target: Any) -> tuple[str, list[Argument]]:
    """Returns the docstring without its list of arguments, and the arguments."""
    text, entries = _written(target)
    summaries = {group: _written(group).text.partition("\n")[0] for group in _groups(target)}
    titles = {name: summary for group, summary in summaries.items() for name in group.__dataclass_fields__}
    arguments = []
    for name, parameter in inspect.signature(target).parameters.items():
        if name != "self" and not (name in ("parent", "name") and hasattr(target, "bind")):  # Flax adds those two.
            kind, description = entries.get(name, ("", ""))
            kind = kind or type_text(parameter.annotation)
            shown = _STARS.get(parameter.kind, "") + name
            arguments.append(Argument(shown, kind, _default_text(parameter), description, titles.get(name)))
    names = {argument.name.lstrip("*") for argument in arguments}
    return _SECTION.sub(lambda found: "" if _parse(found[0]).keys() <= names else found[0], text).strip(), arguments


def _written(source: Any) -> _Written:
    if source in _completed:
        return _completed[source]
    text = inspect.cleandoc(source if isinstance(source, str) else source.__doc__ or "")
    return _Written(text, _parse(text))


def _groups(target: Any) -> list[type[Settings]]:
    return groups_of(_function_of(target))


def _function_of(target: Any) -> Any:
    return target.__init__ if inspect.isclass(target) else target


@functools.cache
def _parse(text: str) -> dict[str, tuple[str, str]]:
    entries = (entry for section in _SECTION.findall(text) for entry in _ENTRY.findall(section))
    return {name: (kind, description) for name, kind, description in entries}


def type_text(annotation: Any) -> str:
    """Returns an annotation without its checks and the names of modules."""
    if annotation is inspect.Parameter.empty:
        return ""
    text = inspect.formatannotation(get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation)
    return re.sub(r"\b(\w+\.)+(?=\w)|~", "", text).replace(_SCHEDULE, "schedule")


def _default_text(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    return "..." if parameter.default is ... else getattr(parameter.default, "__name__", repr(parameter.default))


def _sections(arguments: list[Argument]) -> Iterator[str]:
    for group in dict.fromkeys(argument.group for argument in arguments):
        lines = [f"{(group or 'Args').removesuffix('.')}:"]
        for each in (argument for argument in arguments if argument.group == group):
            default = "" if each.default is None else f", default {each.default}"
            lines.append(f"  {each.name} ({each.type}{default}):\n    {each.description}")
        yield "\n".join(lines)
