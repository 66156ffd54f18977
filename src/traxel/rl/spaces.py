"""The Gymnasium spaces that Traxel supports: checking them, walking them and storing them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError

Space = spaces.Space[Any]
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MAX_NESTING = 16
_LARGEST = np.finfo(np.float32).max
OBSERVATION = "__observation__"
"""The reserved key of an observation that has an action mask beside it. No message shows it."""


def check_spaces(observation_space: Space, action_space: Space) -> None:
    _check_space("action", action_space)
    _check_space("observation", observation_space)


def _check_space(kind: str, whole: Space) -> None:
    level, n_leaves = [whole], 0
    for _ in range(MAX_NESTING + 1):
        for space in level:
            if not isinstance(space, (*ARRAY_SPACES, spaces.Dict, spaces.Tuple)):
                raise UsageError(
                    f"The {kind} space {space} is not supported; Box, Discrete, MultiDiscrete and MultiBinary are, and "
                    f"any Dict or Tuple of them. Wrap the environment in gymnasium.wrappers.Transform{kind.title()}."
                )
            if 0 in (space.shape or ()):
                raise UsageError(f"The {kind} space {space} holds no values. Leave it out.")
            if isinstance(space, spaces.Dict) and len({isinstance(key, str) for key in space.spaces}) > 1:
                raise UsageError(f"The keys of the {kind} space {space} cannot be sorted. Make them all text.")
        n_leaves += sum(isinstance(space, ARRAY_SPACES) for space in level)
        level = [child for space in level for child in _children(space)]
    if level or not n_leaves:
        problem = f"nests deeper than {MAX_NESTING} levels" if level else "is empty"
        raise UsageError(f"The {kind} space {problem}. Wrap the environment to give a simpler one.")


def check_same_spaces(trained: Any, played: Any, played_name: str, trained_name: str) -> None:
    """Each has the two spaces. The bounds of a Box observation may differ: the network never sees them."""

    def form(space: Any) -> Any:
        return (space.shape, space.dtype == np.uint8) if hasattr(space, "low") else choices(space)

    def choices(space: Any) -> Any:
        """Minari stores every Discrete as int64."""
        return range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else space

    if map_space(choices, played.action_space) != map_space(choices, trained.action_space) or (
        map_space(form, played.observation_space) != map_space(form, trained.observation_space)
    ):
        seen, due = (
            space.spaces.get(OBSERVATION, space) if isinstance(space, spaces.Dict) else space
            for space in (played.observation_space, trained.observation_space)
        )
        raise UsageError(
            f"{played_name} must have the spaces of {trained_name}. It observes {seen} and acts "
            f"in {played.action_space}; {trained_name} has {due} and {trained.action_space}."
        )


def lies_within(inner: Any, outer: Any) -> bool:
    """Whether every action of one space is an action of the other."""
    if type(inner) is not type(outer) or inner.shape != outer.shape:
        return False
    if isinstance(inner, spaces.Dict):
        return inner.keys() == outer.keys() and all(lies_within(inner[key], outer[key]) for key in inner)
    if isinstance(inner, spaces.Box):
        # A policy acts in float32, which may lie just outside a float64 bound.
        low, high = (np.clip(bound, -_LARGEST, _LARGEST).astype(np.float32) for bound in (outer.low, outer.high))
        return outer.dtype.kind == "f" and bool((low <= inner.low).all() and (inner.high <= high).all())
    if isinstance(inner, spaces.Discrete | spaces.MultiDiscrete):
        size = "n" if isinstance(inner, spaces.Discrete) else "nvec"
        inner_end, outer_end = (space.start + getattr(space, size) for space in (inner, outer))
        return bool(np.all(outer.start <= inner.start) and np.all(inner_end <= outer_end))
    return bool(inner == outer)


def map_space(function: Callable[..., Any], space: Space, *values: Any) -> Any:
    """Calls `function(leaf_space, *leaves)` throughout, and returns the results as dicts and tuples."""
    if isinstance(space, spaces.Dict):
        return {key: map_space(function, child, *(v[key] for v in values)) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        if any(len(value) != len(space) for value in values):
            raise ValueError(f"a tuple of {len(space)} is due")
        return tuple(map_space(function, child, *(v[i] for v in values)) for i, child in enumerate(space))
    return function(space, *values)


def describe_space(space: Any) -> dict[str, Any]:
    """Returns plain data. It goes by class name, so the old Gym's spaces work too."""
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Dict" in kinds:
        return {"type": "Dict", "spaces": {key: describe_space(child) for key, child in space.spaces.items()}}
    if "Tuple" in kinds:
        return {"type": "Tuple", "spaces": [describe_space(child) for child in space.spaces]}
    if "MultiBinary" in kinds:
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if "Box" in kinds:
        return {"type": "Box", "low": space.low, "high": space.high, "dtype": space.dtype.name}
    start = getattr(space, "start", None)
    if "MultiDiscrete" in kinds:
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": start, "dtype": space.dtype.name}
    if "Discrete" in kinds:
        return {"type": "Discrete", "n": int(space.n), "start": int(start or 0), "dtype": space.dtype.name}
    raise UsageError(f"The space {space} is not supported. Use Box, Discrete, MultiDiscrete or MultiBinary.")


def build_space(description: Mapping[str, Any]) -> Space:
    arguments = dict(description)
    kind = arguments.pop("type")
    if kind == "Dict":
        return spaces.Dict({key: build_space(child) for key, child in arguments["spaces"].items()})
    if kind == "Tuple":
        return spaces.Tuple([build_space(child) for child in arguments["spaces"]])
    return {space.__name__: space for space in ARRAY_SPACES}[kind](**arguments)


def _children(space: Space) -> list[Space]:
    if isinstance(space, spaces.Dict):
        return list(space.values())
    return list(space) if isinstance(space, spaces.Tuple) else []
