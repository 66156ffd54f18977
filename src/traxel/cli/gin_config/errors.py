"""Rewords the errors that pass through gin."""

import contextlib
import re
from collections.abc import Iterator

from traxel.cli.gin_config import hiding, internals
from traxel.cli.gin_config.bindings import Binding, Config
from traxel.cli.gin_config.parsing import names
from traxel.cli.gin_config.references import Graph
from traxel.errors import RunError, TraxelError, UsageError, summarize

_MISSING_BINDING = re.compile(
    r"(\w+)(?:\.__init__)?\(\) missing \d+ required [^:]*: (.*)\n(?:.*\n){0,3}?  In call to configurable '\1'"
)
_UNKNOWN_SETTING = re.compile(r"^(\w+) has no setting '(\w+)'.*", re.MULTILINE)
_GIVEN_TWICE = re.compile(r"([\w.<>]+)\.__init__\(\) got multiple values for (?:keyword )?argument '(\w+)'")
_FROM_THE_ENTRY_POINT = ("random_seed", "env_backend", "dataset")


@contextlib.contextmanager
def in_plain_words(config: Config) -> Iterator[None]:
    """Strips gin's call stack from a message, hides secrets, and says where a refused value was bound."""
    try:
        yield
    except TraxelError as error:
        raw = str(error).partition("\n  In call to configurable")[0]
        message = _UNKNOWN_SETTING.sub(lambda found: _about_unknown(config, found), raw)
        message = hiding.Hider.of(config).in_message(message)
        first_word = message.removeprefix("Each of ").partition(" ")[0].rpartition(".")[2]
        places = [binding.place for key, binding in config.in_force().items() if key[2] == first_word]
        where = f"{places[0]}: " if len(places) == 1 else ""
        cause = error if message == raw else None  # --debug would show it.
        raise (UsageError if isinstance(error, UsageError) else RunError)(where + message) from cause
    except (TypeError, ValueError, RuntimeError) as error:
        if missing := _MISSING_BINDING.match(str(error)):
            name, parameters = missing.groups()
            raise UsageError(
                f"{name} needs a value for {parameters}. Bind it; or if {name} is meant to be handed over "
                "uncalled, as an optimizer, a loss and a trainer are, drop the parentheses."
            ) from error
        if (twice := _GIVEN_TWICE.match(str(error))) and (bound := _for_trainers(config, twice[2])):
            raise UsageError(
                f"{bound.place}: {bound.name} has no effect: the subclass's constructor passes {twice[2]} itself. "
                f"Remove the binding, or make {twice[2]} a parameter of that constructor, with a default."
            ) from error
        if twice and twice[2] in _FROM_THE_ENTRY_POINT:
            raise UsageError(
                f"The trainer's constructor passes its base {twice[2]}, which is in its **kwargs already. "
                f"Make {twice[2]} a parameter of that constructor, with your value as its default."
            ) from error
        if str(error).startswith("Required bindings"):
            raise UsageError(str(error).partition("\n")[0]) from error
        innermost = re.search(r"In call to configurable '(\w+)'", str(error))
        if innermost and f"optax.{innermost[1]}" in internals.full_names():
            raise UsageError(f"optax.{innermost[1]} refuses its bindings ({summarize(error)}).") from error
        raise


def _about_unknown(config: Config, found: re.Match[str]) -> str:
    """gin lets any name into `**kwargs`, so it is a base's constructor that finds the mistake."""
    owner, parameter = found.groups()
    bound = _for_trainers(config, parameter)
    if bound is None:
        return found[0]
    if parameter in internals.parameters_of(bound.key[1]):
        return f"{bound.place}: {bound.name} has no effect: {owner} does not take {parameter}. Remove the binding."
    return f"{bound.place}: {names.about_unknown_parameter(bound.key[1], parameter)}"


def _for_trainers(config: Config, parameter: str) -> Binding | None:
    """Returns the binding of that parameter which a trainer's class was called with."""
    graph = Graph(config)
    calls = [call for call, arguments in internals.calls_so_far().items() if parameter in arguments]
    keys = [graph.key_for(call, parameter) for call in calls if internals.is_trainer(call[1])]
    return next((graph.in_force[key] for key in keys if key in graph.in_force), None)
