"""Stand-ins for the keys of a Dict space that HDF5 cannot take as names, such as 'arm/angle' or 0."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl.spaces import Space

_UNFIT_FOR_A_NAME = re.compile(r"[/\0]|^\.?$")


def stand_ins(observation_space: Space, action_space: Space) -> dict[Any, str]:
    """Returns a name for each key that needs one."""
    keys, names = list(dict.fromkeys([*_keys_in(observation_space), *_keys_in(action_space)])), dict[Any, str]()
    for key in keys:
        if not isinstance(key, str | int):
            raise UsageError(f"A dataset's keys are text or whole numbers, but a Dict space has {key!r}. Rename it.")
        if isinstance(key, int) or _UNFIT_FOR_A_NAME.search(key):
            name = _UNFIT_FOR_A_NAME.sub("_", str(key))
            while name in keys or name in names.values():
                name += "_"
            names[key] = name
    return names


def renamed(tree: Any, names: Mapping[Any, Any]) -> Any:
    """Takes a space, or its values."""
    if isinstance(tree, spaces.Dict | dict):
        items = [(names.get(key, key), renamed(child, names)) for key, child in tree.items()]
        return dict(items) if isinstance(tree, dict) else spaces.Dict(items)
    if isinstance(tree, spaces.Tuple | tuple):
        return type(tree)(renamed(child, names) for child in tree)
    return tree


def _keys_in(space: Space) -> Iterator[Any]:
    if isinstance(space, spaces.Dict):
        yield from space.keys()
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for child in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _keys_in(child)
