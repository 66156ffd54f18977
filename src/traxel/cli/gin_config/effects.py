"""Finds the bindings that gin accepted but that change nothing."""

import difflib
import functools
from collections.abc import Collection

from traxel.cli.gin_config import internals, references
from traxel.cli.gin_config.bindings import TRAIN, Binding, Config, Key, Source, is_macro, is_users_own, is_within
from traxel.cli.gin_config.internals import Call
from traxel.cli.gin_config.problems import Problems
from traxel.cli.gin_config.user_code import UserCode, reads_its_kwargs
from traxel.errors import UsageError, suggest

_LIKENESS_OF_A_TYPO = 0.8
_PASSED_ON_FROM = {"train_env": ["env_name"], "learning_rate": ["lr_schedule_fn", "actor_learning_rate"]}


class Effects:
    """Judges a config by the calls that have been made so far, and by those that the user's code may yet make."""

    def __init__(self, config: Config, code: UserCode) -> None:
        self._config, self._code = config, code
        self._graph, self._calls = references.Graph(config), internals.calls_so_far()
        in_force = self._graph.in_force
        self._called = called = {each for _, configurable in self._calls for each in self._graph.lineage(configurable)}
        taken = {self._graph.key_for(call, name) for call, arguments in self._calls.items() for name in arguments}
        taken |= {key for key in in_force if key not in taken and code.may_query(key)}
        self._referred_to = self._graph.with_reachable(taken)
        # What was handed over uncalled, and has not been called yet, will be called during training.
        used = taken | {key for key in self._referred_to if key[1] not in called or is_macro(key)}
        self.awaited = [b for key, b in in_force.items() if key not in used and self._may_be_called_later(key)]
        self._used = used | self._graph.with_reachable(binding.key for binding in self.awaited)

    def bindings_to_keep(self) -> list[Binding]:
        """Returns those in use, and any for the user's own code, which may yet be called."""
        in_force = self._graph.in_force
        built = set(filter(internals.is_trainer, self._called))
        own = (key for key in in_force if is_users_own(key[1]) and key[1] not in built)
        kept = self._used | self._graph.with_reachable(own)
        return [binding for key, binding in in_force.items() if key in kept]

    def check(self) -> None:
        problems = Problems()
        for key, binding in self._graph.in_force.items():
            if binding.source is Source.TRAXEL:
                continue
            if key in self._used:
                why = self._why_swallowed(key)
            else:
                is_switched_off = binding.source is Source.FILE and key in self._switched_off
                is_excused = is_switched_off or key in self._for_other_runs or self._gives_way(binding)
                why = "" if is_excused else self._why_idle(key)
            if why:
                problems.add(binding.place, f"{binding.name} has no effect: {why}")
        problems.raise_any()

    @functools.cached_property
    def _for_other_runs(self) -> set[Key]:
        return self._graph.reachable_from(self._config.swept) - self._referred_to

    @functools.cached_property
    def _switched_off(self) -> set[Key]:
        """A file is not at fault when a binding that comes later replaces the reference that led to its own."""
        position = self._positions
        replaced = [binding for index, binding in enumerate(self._config.bindings) if index < position[binding.key]]
        reached: set[Key] = set()
        switched_off: set[Key] = set()
        for binding in sorted(replaced, key=lambda each: -position[each.key]):
            new = self._graph.reachable_from([binding], skipped=reached)
            reached |= new
            switched_off |= {key for key in new if position[key] < position[binding.key]}
        return switched_off - self._referred_to

    @functools.cached_property
    def _positions(self) -> dict[Key, int]:
        return {binding.key: index for index, binding in enumerate(self._config.bindings)}

    def _gives_way(self, binding: Binding) -> bool:
        """A base's binding is not at fault when a subclass's follows it, or when the user's files hold both.

        Nor is a file's binding for a trainer, when one for `train` follows it.
        """
        _, configurable, parameter = binding.key
        is_followed = self._positions.get(("", TRAIN, parameter), -1) > self._positions[binding.key]
        if is_followed and binding.source is Source.FILE and internals.is_trainer(configurable):
            return bool(self._calls_of(configurable))
        return any(
            self._positions[other.key] > self._positions[binding.key] or other.source is binding.source is Source.FILE
            for other in self._replacing(binding.key)
            if other.key[1] != binding.key[1]
        )

    def _replacing(self, key: Key) -> list[Binding]:
        """Returns the bindings that calls have taken in its place."""
        scope, configurable, parameter = key
        calls = [call for call in self._calls_of(configurable) if is_within(call[0], scope)]
        keys = [self._graph.key_for(call, parameter) for call in calls if parameter in self._calls[call]]
        return [self._graph.in_force[each] for each in keys if each in self._graph.in_force]

    def _calls_of(self, configurable: str) -> list[Call]:
        return sorted(call for call in self._calls if configurable in self._graph.lineage(call[1]))

    def _scopes_of(self, configurable: str) -> list[str]:
        return list(dict.fromkeys(scope for scope, _ in self._calls_of(configurable)))

    def _may_be_called_later(self, key: Key) -> bool:
        scope, configurable, _ = key
        if not is_users_own(configurable) or any(is_within(each, scope) for each in self._scopes_of(configurable)):
            return False
        return self._code.may_call(configurable) and (not scope or self._may_be_entered(scope))

    def _may_be_entered(self, scope: str) -> bool:
        values = [binding.value for binding in self._graph.in_force.values()]
        named = [reference.config_key[0] for reference in internals.references_in(values)]
        return any(is_within(each, scope) for each in named) or self._code.may_enter(scope)

    def _why_swallowed(self, key: Key) -> str:
        """gin takes any name for a function that has `**kwargs`."""
        _, configurable, parameter = key
        known = internals.parameters_of(configurable)
        if not known or parameter in known or self._code.may_query(key):
            return ""
        is_typo = difflib.get_close_matches(parameter, known, cutoff=_LIKENESS_OF_A_TYPO)
        if reads_its_kwargs(configurable) and (not is_typo or self._code.mentions(parameter)):
            return ""
        return f"it goes into **kwargs, where nothing asks for it.{suggest(parameter, known)}"

    def _why_idle(self, key: Key) -> str:
        scope, configurable, parameter = key
        name, scopes, calls = internals.short_name(configurable), self._scopes_of(configurable), self._calls
        if is_macro(key):
            parameters = {f"{internals.short_name(c)}.{p}" for (_, c), arguments in calls.items() for p in arguments}
            owners = sorted(each for each in parameters if each.endswith(f".{scope}"))
            hint = f" Did you mean {' or '.join(owners)}?" if owners else suggest(scope, scopes)
            return f"nothing in use refers to the macro %{scope}.{hint}"
        if not scopes and not (is_users_own(configurable) and self._code.may_call(configurable)):
            return f"this run never calls {name}. Refer to it as @{name}, or remove the binding."
        matching = [each for each in scopes if is_within(each, scope)]
        if not matching:
            listed = f" It is called in: {', '.join(each or 'no scope' for each in scopes)}." if scopes else ""
            return f"{name} is never called in the scope {scope!r}.{suggest(scope, scopes) or listed}"
        if replacing := self._replacing(key):
            other = replacing[-1]
            if other.key[1] == configurable:
                return f"bindings in narrower scopes replace it. Bind {other.name} instead."
            return f"{other.name}, from {other.place}, goes before it. Bind that instead."
        owners = [
            f"{internals.short_name(c)}.{each}"
            for _, c in calls
            for each in (parameter, *_PASSED_ON_FROM.get(parameter, ()))
            if configurable not in self._graph.lineage(c)
            and c.startswith("traxel.")
            and each in internals.parameters_of(c)
        ]
        return f"Python passes {parameter} when it calls {name}, and that wins." + (
            f" Bind {owners[0]} instead." if owners else ""
        )


def check_only_for(config: Config, names: Collection[str]) -> None:
    """Refuses a command-line binding that is neither one of these, such as "train.inputs", nor leads to one."""
    graph, code = references.Graph(config), UserCode(config)
    used = graph.with_reachable(
        key for key, b in graph.in_force.items() if b.name in names or is_users_own(key[1]) or code.may_query(key)
    )
    references.check_required(binding for key, binding in graph.in_force.items() if key in used)
    for key, binding in graph.in_force.items():
        if binding.source is Source.COMMAND_LINE and key not in used:
            raise UsageError(f"{binding.place}: {binding.name} has no effect. Only {', '.join(names)} are read here.")
