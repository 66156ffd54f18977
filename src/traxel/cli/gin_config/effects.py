"""Finds the bindings that gin accepted but that change nothing."""

import logging
from collections.abc import Collection, Iterable

from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import Binding, Config, Key, Source
from traxel.cli.gin_config.internals import Call
from traxel.errors import UsageError, suggest

logger = logging.getLogger(__name__)


def bindings_to_keep(config: Config) -> list[Binding]:
    """Returns those in use, and any for the user's own code, which may yet be called."""
    in_force = config.in_force()
    used = _used_keys(in_force, internals.calls_so_far())
    return [binding for key, binding in in_force.items() if key in used or _is_users_own(key)]


def check_effects(config: Config, *, users_own: bool) -> None:
    """Refuses or reports idle bindings, either for Traxel's names or for the user's own.

    Traxel's can be judged once the trainer is built. The user's may first be called by an environment's reset.
    """
    in_force = config.in_force()
    calls = internals.calls_so_far()
    used = _used_keys(in_force, calls)
    orphaned = _reachable_from((b for b in config.bindings if in_force[b.key] is not b), in_force)
    mistakes = []
    for key, binding in in_force.items():
        if binding.source is Source.TRAXEL or _is_users_own(key) != users_own:
            continue
        if key in used:
            _warn_if_swallowed(binding)
            continue
        message = f"{binding.place}: {binding.name} has no effect: {_why_idle(key, calls)}"
        # A file is not at fault when a later binding replaced the reference that led to it.
        if binding.source is Source.COMMAND_LINE or (binding.source is Source.TOP_FILE and key not in orphaned):
            mistakes.append(message)
        else:
            logger.warning("%s", message)
    if mistakes:
        raise UsageError("\n".join(mistakes))


def check_only_for(config: Config, names: Collection[str]) -> None:
    """Refuses a command-line binding that is neither one of these, such as "train.inputs", nor leads to one."""
    in_force = config.in_force()
    roots = [binding for binding in in_force.values() if binding.name in names]
    used = _reachable_from(roots, in_force) | {binding.key for binding in roots}
    for key, binding in in_force.items():
        if binding.source is Source.COMMAND_LINE and key not in used and not _is_users_own(key):
            raise UsageError(f"{binding.place}: {binding.name} has no effect. Only {', '.join(names)} are read here.")


def _is_users_own(key: Key) -> bool:
    return not key[1].startswith(("traxel.", "optax.", "gin."))


def _used_keys(in_force: dict[Key, Binding], calls: dict[Call, dict[str, object]]) -> set[Key]:
    used = {_key_in_force(call, parameter, in_force) for call, arguments in calls.items() for parameter in arguments}
    # What was handed over uncalled, and has not been called yet, will be called during training.
    called = {configurable for _, configurable in calls}
    handed_over = [in_force[key] for key in used if key in in_force]
    return used | {key for key in _reachable_from(handed_over, in_force) if key[1] not in called}


def _key_in_force(call: Call, parameter: str, in_force: dict[Key, Binding]) -> Key:
    """A call in scope a/b takes a binding from a/b, or else from a, or else from no scope."""
    scope, configurable = call
    while scope and (scope, configurable, parameter) not in in_force:
        scope = scope.rpartition("/")[0]
    return scope, configurable, parameter


def _reachable_from(bindings: Iterable[Binding], in_force: dict[Key, Binding]) -> set[Key]:
    reached: set[Key] = set()
    values = [binding.value for binding in bindings]
    while values:
        for reference in internals.references_in(values.pop()):
            call = reference.config_key
            keys = {_key_in_force(call, key[2], in_force) for key in in_force if key[1] == call[1]}
            new_keys = (keys & in_force.keys()) - reached
            reached |= new_keys
            values += [in_force[key].value for key in new_keys]
    return reached


def _why_idle(key: Key, calls: dict[Call, dict[str, object]]) -> str:
    scope, configurable, parameter = key
    name = internals.short_name(configurable)
    scopes = sorted(called_scope for called_scope, called in calls if called == configurable)
    if configurable == internals.MACRO:
        parameters = {f"{internals.short_name(c)}.{p}" for (_, c), arguments in calls.items() for p in arguments}
        owners = sorted(each for each in parameters if each.endswith(f".{scope}"))
        hint = f" Did you mean {' or '.join(owners)}?" if owners else suggest(scope, scopes)
        return f"nothing in use refers to the macro %{scope}.{hint}"
    if not scopes:
        return f"this run never calls {name}. Refer to it as @{name}, or remove the binding."
    matching = [each for each in scopes if f"{each}/".startswith(f"{scope}/") or not scope]
    if not matching:
        hint = suggest(scope, scopes) or f" It is called in: {', '.join(each or 'no scope' for each in scopes)}."
        return f"{name} is never called in the scope {scope!r}.{hint}"
    if any(parameter in calls[each, configurable] for each in matching):
        return f"bindings in narrower scopes replace it. Bind {matching[-1]}/{name}.{parameter} instead."
    instead = {"train_env": "env_name"}.get(parameter, parameter)
    owners = [
        f"{internals.short_name(c)}.{instead}"
        for _, c in calls
        if c != configurable and c.startswith("traxel.") and instead in internals.parameters_of(c)
    ]
    return f"Python passes {parameter} when it calls {name}, and that wins." + (
        f" Bind {owners[0]} instead." if owners else ""
    )


def _warn_if_swallowed(binding: Binding) -> None:
    """gin cannot tell a typo from an option that a function reads out of its `**kwargs`."""
    _, configurable, parameter = binding.key
    known = internals.parameters_of(configurable)
    if known and parameter not in known:
        logger.warning(
            "%s: %s is not a named parameter, so it goes into **kwargs, where it may be ignored.%s",
            *(binding.place, binding.name, suggest(parameter, known)),
        )
