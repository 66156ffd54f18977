"""Follows @references and %macros from binding to binding, without evaluating them."""

import collections
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import TRAIN, Binding, Config, Key, is_macro, is_users_own
from traxel.cli.gin_config.internals import Call
from traxel.cli.gin_config.problems import Problems
from traxel.errors import UsageError, suggest
from traxel.supervised import Loop

REQUIRED = "%gin.REQUIRED"

MAX_DEPTH = 64
"""Of brackets and references together. gin evaluates them by recursion."""
MAX_REFERENCES = 10_000
MAX_ITEMS = 1_000_000
_CHARACTERS_IN_AN_ITEM = 100


class Graph:
    """The bindings in force, each leading to those that its references take."""

    def __init__(self, config: Config) -> None:
        self.in_force = config.in_force()
        self._parameters: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for _, configurable, parameter in self.in_force:
            self._parameters[configurable][parameter] = None
        self.lineage = functools.cache(self._lineage)

    def _lineage(self, configurable: str) -> list[str]:
        """Returns those whose bindings it takes: itself, and then a trainer's bases. `train` stands for its `Loop`."""
        if configurable == TRAIN and "trainer_class" not in self._parameters[TRAIN]:
            return [TRAIN, *internals.names_of(Loop.__mro__)]
        if not internals.is_trainer(configurable):
            return [configurable]
        return [configurable, *internals.names_of(internals.wrapped_and_wrapper(configurable)[0].__mro__[1:])]

    def key_for(self, call: Call, parameter: str) -> Key:
        """A call in scope a/b takes a binding from a/b, or else from a, or else from no scope; and then a base's."""
        for configurable in self.lineage(call[1]):
            scope = call[0]
            while scope and (scope, configurable, parameter) not in self.in_force:
                scope = scope.rpartition("/")[0]
            if (scope, configurable, parameter) in self.in_force:
                return scope, configurable, parameter
        return "", call[1], parameter

    def taken_by(self, call: Call) -> list[Binding]:
        parameters = dict.fromkeys(name for each in self.lineage(call[1]) for name in self._parameters[each])
        keys = (self.key_for(call, parameter) for parameter in parameters)
        return [self.in_force[key] for key in keys if key in self.in_force]

    def reachable_from(self, bindings: Iterable[Binding], skipped: Container[Key] = ()) -> set[Key]:
        reached: set[Key] = set()
        values = [binding.value for binding in bindings]
        while values:
            for reference in internals.references_in(values.pop()):
                new = [b for b in self.taken_by(reference.config_key) if b.key not in reached and b.key not in skipped]
                reached.update(binding.key for binding in new)
                values += [binding.value for binding in new]
        return reached

    def with_reachable(self, keys: Iterable[Key]) -> set[Key]:
        bindings = [self.in_force[key] for key in keys if key in self.in_force]
        return {binding.key for binding in bindings} | self.reachable_from(bindings)

    def with_macros(self, bindings: Iterable[Binding]) -> list[Binding]:
        """Adds the macros that these are made of."""
        bindings = list(bindings)
        macros = self.reachable_from(bindings, skipped={key for key in self.in_force if not is_macro(key)})
        return bindings + [self.in_force[key] for key in sorted(macros)]


def check(config: Config, problems: Problems) -> None:
    """Finds macros with no value, and values that gin would never finish evaluating."""
    graph = Graph(config)
    macros = {key[0] for key in graph.in_force if is_macro(key)}
    for binding in graph.in_force.values():
        for name, configurable in (reference.config_key for reference in internals.references_in(binding.value)):
            if configurable == internals.MACRO and name not in macros:
                problems.add(binding.place, f"the macro %{name} is never given a value.{suggest(name, macros)}")
    sizes = _Sizes(graph)
    with problems.at(""):
        for binding in graph.in_force.values():
            sizes.of_binding(binding, binding.key[0], depth=0)


def check_required(bindings: Iterable[Binding]) -> None:
    """gin hands this marker over as an object, which would count as True."""
    problems = Problems()
    for binding in bindings:
        if REQUIRED in map(repr, internals.references_in(binding.value)):
            problems.add(binding.place, f"{binding.name} is {REQUIRED}, and nothing gives it a value. Bind it.")
    problems.raise_any()


class _Size(NamedTuple):
    n_items: int
    n_references: int
    depth: int


class _Sizes:
    """Measures values as gin would build them: it evaluates a reference anew wherever it stands."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[tuple[Key, str], _Size] = {}
        self._trail: list[tuple[Binding, str]] = []

    def of_binding(self, binding: Binding, scope: str, depth: int) -> _Size:
        if (binding.key, scope) not in self._known:
            self._refuse_a_cycle(binding, scope)
            self._trail.append((binding, scope))
            self._known[binding.key, scope] = self._of_value(binding.value, scope, depth)
            self._trail.pop()
        size = self._known[binding.key, scope]
        if size.n_items > MAX_ITEMS or size.n_references > MAX_REFERENCES:
            raise UsageError(
                f"{binding.place}: {binding.name} grows to more than {MAX_ITEMS:,} items or {MAX_REFERENCES:,} "
                "references, the limit, once its macros are filled in. Build so large a value in Python."
            )
        return size

    def _of_value(self, value: Any, scope: str, depth: int) -> _Size:
        self._check_depth(depth)
        parts = list(self._of_parts(value, scope, depth + 1))
        n_characters = len(value) if isinstance(value, str | bytes) else 0
        size = _Size(
            1 + n_characters // _CHARACTERS_IN_AN_ITEM + sum(part.n_items for part in parts),
            internals.is_reference(value) + sum(part.n_references for part in parts),
            max((part.depth + 1 for part in parts), default=0),
        )
        self._check_depth(depth + size.depth)
        return size

    def _of_parts(self, value: Any, scope: str, depth: int) -> Iterator[_Size]:
        if isinstance(value, Mapping | list | tuple):
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            yield from (self._of_value(item, scope, depth) for item in items)
        # The user's code may be handed itself, to build a tree. What Traxel is handed, it calls.
        elif internals.is_reference(value) and (value.evaluate or not is_users_own(value.config_key[1])):
            call = value.config_key[0] or scope, value.config_key[1]
            yield from (self.of_binding(binding, call[0], depth) for binding in self._graph.taken_by(call))

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            first = self._trail[0][0]
            raise UsageError(
                f"{first.place}: {first.name} nests brackets and references more than {MAX_DEPTH} deep, the limit. "
                "Flatten it."
            )

    def _refuse_a_cycle(self, binding: Binding, scope: str) -> None:
        steps = [(each.key, its_scope) for each, its_scope in self._trail]
        if (binding.key, scope) not in steps:
            return
        cycle = [each for each, _ in self._trail[steps.index((binding.key, scope)) :]]
        listed = " -> ".join(each.name for each in [*cycle, binding])
        if all(is_macro(each.key) for each in cycle):
            raise UsageError(f"{cycle[-1].place}: macros refer to each other: {listed}.")
        raise UsageError(
            f"{cycle[-1].place}: {binding.name} needs its own value: {listed}. To use one configurable inside "
            "itself, give the inner one a scope, as in @inner/name, and bind inner/name's parameters."
        )
