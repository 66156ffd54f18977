"""A host environment that hands over a picture of each state."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from traxel.errors import UsageError, install_hint, summarize
from traxel.jaxboard.media import to_rgb
from traxel.rl.envs.backends import is_gymnasium_id
from traxel.rl.envs.host.group import GroupStep, LocalEnvs, Mask, Seeds
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.registry import EnvSettings, is_ready_made, open_env

_DEFAULT_FRAME_RATE = 30


class VideoEnv(LocalEnvs):
    """One environment. It draws nothing until `record` is called."""

    def __init__(self, env: Any, settings: EnvSettings) -> None:
        if is_gymnasium_id(env) or _takes_render_mode(env):
            settings = dataclasses.replace(
                settings, env_kwargs={**(settings.env_kwargs or {}), "render_mode": "rgb_array"}
            )
        group = open_env(env, dataclasses.replace(settings, env_backend="auto"), default_n_envs=1)
        if not isinstance(group, LocalEnvs) or getattr(group.first, "render_mode", None) != "rgb_array":
            if not isinstance(group, CompiledEnv):
                group.close()
            raise UsageError(
                "A video needs a single Gymnasium environment whose render_mode is 'rgb_array'. Give an id, "
                "a function that takes render_mode, or an environment made with it."
            )
        super().__init__([group.first], group.factory, group.should_renew, group.reading)
        self.frames_per_second: float = getattr(group.first, "metadata", {}).get("render_fps") or _DEFAULT_FRAME_RATE
        self._n_episodes_left, self._is_recording, self._has_just_reset = 0, False, False

    def record(self, n_episodes: int, add_frame: Callable[[Any], None]) -> None:
        """Passes on every state of the next episodes, the last ones included, as RGB bytes."""
        self._n_episodes_left, self._add_frame = n_episodes, add_frame

    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        self._has_just_reset = True
        return super().reset(mask, seeds)

    def step(self, actions: Any) -> GroupStep:
        # An episode counts from its first step, since a reset may be followed by another.
        if self._has_just_reset:
            self._has_just_reset, self._is_recording = False, self._n_episodes_left > 0
            self._n_episodes_left -= 1
            self._take_frame()
        result = super().step(actions)
        self._take_frame()
        return result

    def render(self) -> Any:
        try:
            return to_rgb(self.first.render())
        except Exception as error:
            text = f"{type(error).__module__} {error}".lower()
            fix = "Check that its render() returns an image."
            if "pygame" in text:
                fix = install_hint("video")
            elif any(word in text for word in ("mujoco", "opengl", "glfw")):
                fix = "Without a screen, MuJoCo needs MUJOCO_GL=egl, or MUJOCO_GL=osmesa and that library."
            raise UsageError(f"The environment cannot be drawn ({summarize(error)}). {fix}") from error

    def _take_frame(self) -> None:
        if self._is_recording:
            self._add_frame(self.render())


def _takes_render_mode(env: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return not is_ready_made(env) and "render_mode" in inspect.signature(env).parameters
    return False
