"""The state of an environment that offers `get_resume_state` and `set_resume_state`, and of the wrappers round it."""

import inspect
from typing import Any, NamedTuple

import gymnasium

from traxel.errors import UsageError
from traxel.rl.envs import plain_data
from traxel.rl.envs.host.wrappers import layers_of

GETTER, SETTER = "get_resume_state", "set_resume_state"

# What changes in each of Gymnasium's wrappers, beyond the normalizers' statistics and what any reset sets.
_STOCK_STATE = {
    "AtariPreprocessing": ("lives", "game_over", "obs_buffer"),
    "DelayObservation": ("observation_queue",),
    "FrameStackObservation": ("obs_queue", "padding_value"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "RecordEpisodeStatistics": ("episode_count", "episode_returns", "episode_lengths", "return_queue", "length_queue"),
    "StickyAction": ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    "TimeAwareObservation": ("timesteps",),
    "TimeLimit": ("_elapsed_steps",),
}
_NORMALIZERS = ("NormalizeObservation", "NormalizeReward")
_STOCK_WITHOUT_STATE = (
    *("OrderEnforcing", "PassiveEnvChecker", "ClipAction", "DiscretizeAction", "RepeatAction", "RescaleAction"),
    *("AddRenderObservation", "DiscretizeObservation", "DtypeObservation", "FilterObservation", "FlattenObservation"),
    *("GrayscaleObservation", "RescaleObservation", "ReshapeObservation", "ResizeObservation", "ClipReward"),
)
_TRANSFORMS = ("TransformAction", "TransformObservation", "TransformReward")
_OF_EVERY_WRAPPER = {"env", "_action_space", "_observation_space", "_metadata", "_cached_spec", "_saved_kwargs"}


class ResumeState(NamedTuple):
    """One environment's.

    Attributes:
      data: What the layers that can be saved hold.
      gap: Names a layer that cannot. Its episode must then be replayed, and `data` goes on top.
      lives: The latest `info["lives"]`, if there is one.
    """

    data: bytes
    gap: str | None
    lives: Any = None


def is_offered(env: Any) -> bool:
    return any(map(_has_methods, _layers(env)))


def read(env: Any) -> ResumeState:
    layers = _layers(env)
    parts = [(type(layer).__name__, part) for layer in layers if (part := _read_layer(layer))]
    data = plain_data.encode(parts, f"What {GETTER} returns")
    return ResumeState(data, next((type(layer).__name__ for layer in layers if not _is_saved(layer, layers)), None))


def write(env: Any, state: ResumeState) -> bool:
    """Takes an environment that has been reset. Returns False, and leaves it alone, if it has other layers now."""
    layers = [layer for layer in _layers(env) if _has_methods(layer) or _stock_attributes(layer)]
    parts = plain_data.decode(state.data)
    if [(type(x).__name__, _has_methods(x)) for x in layers] != [(name, "own" in part) for name, part in parts]:
        return False
    for layer, (_, part) in reversed(list(zip(layers, parts, strict=True))):
        for name in _stock_attributes(layer):
            setattr(layer, name, part["stock"][name])
        if "own" in part:
            getattr(layer, SETTER)(part["own"])
        if "np_random" in part:  # Last, since the setter may draw from it.
            layer.np_random.bit_generator.state = part["np_random"]
    return True


def _read_layer(layer: Any) -> dict[str, Any]:
    part: dict[str, Any] = {}
    if names := _stock_attributes(layer):
        part["stock"] = {name: getattr(layer, name) for name in names}
    if _has_methods(layer):
        part["own"] = getattr(layer, GETTER)()
        # Asking for a generator that no reset has seeded would make one from the system's entropy.
        if hasattr(vars(layer).get("_np_random"), "bit_generator"):
            part["np_random"] = layer.np_random.bit_generator.state
    return part


def _layers(env: Any) -> list[Any]:
    """An environment that has the methods answers for any other that it holds."""
    layers = layers_of(env)
    ends = [index for index, layer in enumerate(layers) if _has_methods(layer) and not _is_wrapper(layer)]
    return layers[: ends[0] + 1] if ends else layers


def _is_wrapper(layer: Any) -> bool:
    return any(kind.__name__ in ("Wrapper", "VectorWrapper") for kind in type(layer).__mro__)


def _has_methods(layer: Any) -> bool:
    """It goes by the class, since old wrappers pass every name on."""
    has_getter, has_setter = hasattr(type(layer), GETTER), hasattr(type(layer), SETTER)
    if has_getter != has_setter:
        raise UsageError(f"{type(layer).__name__} has only one of {GETTER} and {SETTER}. Give it both.")
    return has_getter


def _stock_name(kind: type) -> str:
    return kind.__name__ if kind.__module__.rpartition(".")[0] == "gymnasium.wrappers" else ""


def _stock_attributes(layer: Any) -> list[str]:
    return [name for kind in type(layer).__mro__ for name in _STOCK_STATE.get(_stock_name(kind), ())]


def _is_saved(layer: Any, layers: list[Any]) -> bool:
    name = _stock_name(type(layer))
    if _has_methods(layer) or name in _STOCK_STATE or name in _STOCK_WITHOUT_STATE:
        return True
    if name in _NORMALIZERS:  # Only one of each kind has its statistics saved.
        return sum(isinstance(other, type(layer)) for other in layers) == 1
    if name in _TRANSFORMS:
        return _is_pure(layer.func)
    return isinstance(layer, gymnasium.Wrapper) and vars(layer).keys() <= _OF_EVERY_WRAPPER


def _is_pure(function: Any) -> bool:
    """Whether a function refers to nothing but modules and constants."""
    if not inspect.isfunction(function):
        return False
    found = inspect.getclosurevars(function)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held = [*found.nonlocals.values(), *found.globals.values(), *defaults]
    return all(inspect.ismodule(value) or isinstance(value, int | float | str | None) for value in held)
