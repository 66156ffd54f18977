"""The state that users' own code keeps on the host: a callback's, or a subclass's."""

import copy
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from traxel.errors import UsageError

_MAX_STATE_DEPTH = 16


class Stateful(Protocol):
    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


class SavedStates:
    """Saves each owner's state under its name, and remembers the one that it began with."""

    def __init__(self, owners: Mapping[str, Stateful]) -> None:
        self._owners = owners
        try:
            self._first = self.take()
        except AttributeError as error:
            raise UsageError(
                f"get_state is first called before the first reset, and fails then ({error}). Give the attribute its "
                "first value in the class, or in the constructor before it calls the base's; each reset restores it."
            ) from error

    def take(self) -> dict[str, Any]:
        return {name: _storable(owner, owner.get_state()) for name, owner in self._owners.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        """One that has no state there goes back to its first."""
        for name, owner in self._owners.items():
            state = states.get(name, self._first[name])
            if state is not None or owner.get_state() is not None:
                owner.set_state(copy.deepcopy(state))


def _storable(owner: object, state: Any, depth: int = 0) -> Any:
    """Returns a copy, since it is written in the background."""
    if state is None or type(state) in (bool, int, float, str, bytes):
        return state
    if isinstance(state, np.generic | np.ndarray | jax.Array) and np.dtype(state.dtype).kind in "biufc":
        return state.item() if isinstance(state, np.generic) else np.array(state)
    if depth < _MAX_STATE_DEPTH and type(state) in (list, tuple):
        return type(state)(_storable(owner, item, depth + 1) for item in state)
    if depth < _MAX_STATE_DEPTH and type(state) is dict:
        return {_storable(owner, key, depth + 1): _storable(owner, item, depth + 1) for key, item in state.items()}
    raise UsageError(
        f"The state of {type(owner).__name__} holds a {type(state).__name__}, which a checkpoint cannot. Return "
        f"numbers, text and arrays, in lists, tuples and dicts that nest at most {_MAX_STATE_DEPTH} deep."
    )
