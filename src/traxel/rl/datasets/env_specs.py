"""Translates between the `EnvSpec` that a Minari dataset stores, and an id with arguments as Traxel takes them."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from traxel.rl.envs.backends import is_gymnasium_id
from traxel.rl.envs.host import atari
from traxel.rl.spaces import Space
from traxel.secrets import redact
from traxel.settings.describe import is_plain

_PREPROCESSING = "gymnasium.wrappers.atari_preprocessing:AtariPreprocessing"
_TIME_LIMIT = "gymnasium.wrappers.common:TimeLimit"
_PREPROCESSED_SHAPE = (84, 84)


class NamedEnv(NamedTuple):
    id: str
    kwargs: dict[str, Any]


def spec_of(environment: Mapping[str, Any] | None) -> EnvSpec | None:
    """Takes an id and its arguments. Returns the spec from which Gymnasium makes the same, with secrets hidden."""
    if not environment or not is_gymnasium_id(environment["id"]):
        return None
    kwargs = dict(environment["kwargs"])
    if atari.is_atari(environment["id"]):
        return _spec_of_game(environment["id"], kwargs)
    usual = gymnasium.registry.get(environment["id"].rpartition(":")[2])
    if not usual or not (entry_point := _as_text(usual.entry_point)):
        return None
    kwargs.pop("disable_env_checker", None)
    limit = kwargs.pop("max_episode_steps", None) or usual.max_episode_steps
    return dataclasses.replace(
        usual,
        entry_point=entry_point,
        kwargs=redact(usual.kwargs | kwargs),
        max_episode_steps=None if limit == -1 else limit,
    )


def env_of(spec: EnvSpec | None, observation_space: Space | None = None) -> NamedEnv | None:
    """Only a registered id will do: no entry point that the file names is ever imported."""
    if spec is None:
        return None
    if atari.is_atari(spec.id):
        atari.register_games()
    if not (usual := gymnasium.registry.get(spec.id)):
        return None
    # The file has been through JSON, which turns a tuple into a list.
    defaults = json.loads(json.dumps(redact(usual.kwargs), default=repr))
    kwargs = {key: x for key, x in spec.kwargs.items() if key != "render_mode" and (key, x) not in defaults.items()}
    if spec.max_episode_steps != usual.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    if not is_plain(kwargs):
        return None
    if atari.is_atari(spec.id):
        return _game_of(spec, kwargs, observation_space)
    return None if spec.additional_wrappers else NamedEnv(spec.id, kwargs)


def is_safe_to_make(spec: EnvSpec) -> bool:
    """Whether `gymnasium.make(spec)` would call nothing but what is registered here."""
    return env_of(spec) is not None and spec.entry_point == gymnasium.spec(spec.id).entry_point


def _as_text(entry_point: Any) -> str | None:
    """A spec is stored as JSON, so a class or function must be one that another process can import by its name."""
    if not callable(entry_point):
        return entry_point
    module, name = getattr(entry_point, "__module__", None) or "__main__", getattr(entry_point, "__name__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is entry_point
    return f"{module}:{name}" if is_importable else None


def _spec_of_game(env_id: str, kwargs: Mapping[str, Any]) -> EnvSpec:
    with contextlib.closing(atari.make_atari(env_id, **kwargs)) as game:
        spec = game.spec
    assert spec is not None
    if not (spec.additional_wrappers and spec.max_episode_steps):
        return spec
    # A spec's own limit lies beneath its wrappers, where it would count frames and not steps.
    limit = WrapperSpec("TimeLimit", _TIME_LIMIT, {"max_episode_steps": spec.max_episode_steps})
    return dataclasses.replace(spec, max_episode_steps=None, additional_wrappers=(*spec.additional_wrappers, limit))


def _game_of(spec: EnvSpec, kwargs: dict[str, Any], observation_space: Space | None) -> NamedEnv | None:
    wrappers = spec.additional_wrappers
    if not wrappers:
        # Traxel's first datasets of preprocessed frames name no wrapper.
        is_preprocessed = observation_space and observation_space.shape == _PREPROCESSED_SHAPE
        return NamedEnv(spec.id, kwargs if is_preprocessed else kwargs | {"preprocessing": False})
    if [wrapper.entry_point for wrapper in wrappers] not in ([_PREPROCESSING], [_PREPROCESSING, _TIME_LIMIT]):
        return None
    stored = wrappers[0].kwargs or {}
    kwargs = {key: x for key, x in kwargs.items() if key not in ("obs_type", "frameskip", "max_episode_steps")}
    kwargs["frameskip"] = stored["frame_skip"]
    if wrappers[1:]:
        kwargs |= wrappers[1].kwargs or {}
    elif spec.max_episode_steps:
        kwargs["max_episode_steps"] = math.ceil(spec.max_episode_steps / stored["frame_skip"])
    return NamedEnv(spec.id, kwargs) if _spec_of_game(spec.id, kwargs).additional_wrappers[0].kwargs == stored else None
