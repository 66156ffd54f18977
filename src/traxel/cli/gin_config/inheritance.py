"""Gives a trainer's class the bindings of its bases, and refuses those that do not arrive."""

from collections.abc import Sequence
from typing import Any

import gin

from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import Config, Key, Source, is_users_own
from traxel.cli.gin_config.problems import Problems
from traxel.cli.gin_config.references import Graph
from traxel.settings.constructors import Constructor, constructor_calls, constructors_of
from traxel.settings.describe import describe
from traxel.trainer import Trainer


def pass_down(config: Config) -> None:
    """Has gin give each subclass what its bases are bound to. The config keeps the names that were written."""
    written_defaults = _written_defaults_in_the_way(Graph(config))
    config.bindings = [binding for binding in config.bindings if binding.key not in written_defaults]
    graph = Graph(config)
    for heir in internals.full_names():
        if _lacks_eval_env(graph, heir):
            gin.bind_parameter(("", heir, "eval_env"), None)
        for scope, base, parameter in graph.in_force:
            if base in graph.lineage(heir)[1:] and internals.takes(heir, parameter):
                value = graph.in_force[graph.key_for((scope, heir), parameter)].value
                gin.bind_parameter((scope, heir, parameter), value)


def _lacks_eval_env(graph: Graph, heir: str) -> bool:
    """Trax's constructors give it no default, and `train_rl` passes none, so as not to override a binding."""
    if not internals.is_trainer(heir):
        return False
    parameter = constructors_of(internals.wrapped_and_wrapper(heir)[0])[0].parameters.get("eval_env")
    is_required = parameter is not None and parameter.default is parameter.empty
    return is_required and graph.key_for(("", heir), "eval_env") not in graph.in_force


def _written_defaults_in_the_way(graph: Graph) -> set[Key]:
    """A run's `config.gin` lists the subclass's defaults, and a default never wins over the user's binding."""
    bound = {key[1:] for key, binding in graph.in_force.items() if binding.source is not Source.TRAXEL}
    return {
        key
        for key, binding in graph.in_force.items()
        if binding.source is Source.TRAXEL
        and any((base, key[2]) in bound for base in graph.lineage(key[1])[1:])
        and (parameter := internals.parameters_of(key[1]).get(key[2]))
        and repr(parameter.default) == repr(binding.value)
    }


def check_arrived(config: Config, trainer: Trainer) -> None:
    """Call it while the trainer is being built. A shipped config's bindings count too: the user means to have them."""
    graph, calls, problems = Graph(config), internals.calls_so_far(), Problems()
    classes, kind = internals.names_of(type(trainer).__mro__), type(trainer).__name__
    for key, binding in graph.in_force.items():
        _, owner, parameter = key
        if owner not in classes:
            continue
        heirs = [call for call in calls if owner in graph.lineage(call[1])]
        reached = [call for call in heirs if graph.key_for(call, parameter) == key]
        takers = [call[1] for call in reached if parameter in calls[call]]
        why = ""
        if not heirs:
            why = f"gin does not build this {kind}. Mark its class @gin.configurable, and bind it as trainer_class."
        elif reached and not any(internals.takes(heir, parameter) for _, heir in reached):
            heir = reached[0][1]
            fix = "Add **kwargs to its constructor and pass them on, or remove" if is_users_own(heir) else "Remove"
            why = f"{internals.short_name(heir)} does not take {parameter}. {fix} the binding."
        elif takers and takers[0] != owner:
            why = _why_stopped(constructor_calls(trainer), internals.wrapped_and_wrapper(owner)[0], parameter)
        if why:
            problems.add(binding.place, f"{binding.name} has no effect: {why}")
    problems.raise_any()


def _why_stopped(calls: Sequence[Constructor], base: type, parameter: str) -> str:
    """A subclass that names the parameter may change its value on the way. One that takes it blindly may add to it."""
    askers = [call for call in calls if parameter in call.parameters]
    receiver = next((call for call in askers if call.is_traxels or issubclass(base, call.owner)), None)
    if receiver is None or parameter not in calls[0].arguments:
        return ""
    kind, fix = calls[0].owner.__name__, f"If that is meant, bind {calls[0].owner.__name__}.{parameter} too."
    if parameter not in receiver.arguments:
        return f"{kind} does not pass {parameter} on to {receiver.owner.__name__}. {fix}"
    given, arrived = calls[0].arguments[parameter], receiver.arguments[parameter]
    if askers[0] is not receiver or _is_kept(given, arrived):
        return ""
    return f"{kind} gives {receiver.owner.__name__} another {parameter}. {fix}"


def _is_kept(given: Any, arrived: Any) -> bool:
    if isinstance(given, list | tuple) and isinstance(arrived, list | tuple) and len(arrived) > len(given):
        return all(any(item is each for each in arrived) for item in given)
    return given is arrived or describe(given) == describe(arrived)


def defaults_behind_kwargs(graph: Graph, trainer: Trainer) -> dict[Key, object]:
    """Returns the bases' defaults that the trainer is using, which gin cannot see through `**kwargs`."""
    called = {configurable for _, configurable in internals.calls_so_far()}
    classes = [name for name in internals.names_of(type(trainer).__mro__) if name in called]
    calls = constructor_calls(trainer)
    defaults: dict[str, Any] = {}
    for index, call in enumerate(calls if classes else ()):
        # The monitor has arrived, which shows that the `**kwargs` that held it are passed on.
        if not all(each.is_open and "monitor" not in each.parameters for each in calls[:index]):
            break
        named = {*call.arguments, *(name for each in calls[:index] for name in each.parameters)}
        if index and not set(internals.names_of([call.owner])) & set(classes[1:]):
            defaults |= {name: each.default for name, each in call.parameters.items() if name not in named}
    bound = {key[2] for key in graph.in_force if key[1] in graph.lineage(classes[0])} if classes else set()
    return {
        ("", classes[0], name): value
        for name, value in defaults.items()
        if name not in bound and internals.can_be_written(value) and describe({name: value}) == {name: describe(value)}
    }
