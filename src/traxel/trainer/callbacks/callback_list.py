"""A loop's callbacks: how they are built, and how their state is saved."""

import collections
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.trainer.callbacks.callback import TrainingStepCallback

_MAX_STATE_DEPTH = 16


class CallbackSet:
    """States are saved by class name, so that callbacks can be added, dropped and reordered on a resume."""

    def __init__(self, given: Any, loop: Any) -> None:
        self._named: dict[str, TrainingStepCallback] = {}
        counts: collections.Counter[str] = collections.Counter()
        for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
            callback = each(loop) if callable(each) and not isinstance(each, TrainingStepCallback) else each
            if not isinstance(callback, TrainingStepCallback):
                raise UsageError(f"Each of callbacks must be a TrainingStepCallback or its class, but one is {each!r}.")
            callback.loop, kind = loop, type(callback).__name__
            self._named[f"{kind}/{counts[kind]}"] = callback
            counts[kind] += 1
        self._first_states = self.states()

    def __iter__(self) -> Iterator[TrainingStepCallback]:
        return iter(self._named.values())

    def states(self) -> dict[str, Any]:
        return {name: _storable(name, callback.get_state()) for name, callback in self._named.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        """One that has no state there goes back to its first."""
        for name, callback in self._named.items():
            if name in states or self._first_states[name] is not None or callback.get_state() is not None:
                callback.set_state(copy.deepcopy(states.get(name, self._first_states[name])))


class LaterWriter:
    """What a callback's constructor gets for a writer. It follows the loop into whichever folder that opens."""

    def __init__(self, current: Callable[[], SummaryWriter]) -> None:
        self._current = current

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)


def _storable(name: str, state: Any, depth: int = 0) -> Any:
    """Returns a copy, since it is written in the background."""
    if state is None or type(state) in (bool, int, float, str, bytes):
        return state
    if isinstance(state, np.generic | np.ndarray | jax.Array) and np.dtype(state.dtype).kind in "biufc":
        return state.item() if isinstance(state, np.generic) else np.array(state)
    if depth < _MAX_STATE_DEPTH and type(state) in (list, tuple):
        return type(state)(_storable(name, item, depth + 1) for item in state)
    if depth < _MAX_STATE_DEPTH and type(state) is dict:
        return {_storable(name, key, depth + 1): _storable(name, item, depth + 1) for key, item in state.items()}
    raise UsageError(
        f"The state of {name.partition('/')[0]} holds a {type(state).__name__}, which a checkpoint cannot. Return "
        f"numbers, text and arrays, in lists, tuples and dicts that nest at most {_MAX_STATE_DEPTH} deep."
    )
