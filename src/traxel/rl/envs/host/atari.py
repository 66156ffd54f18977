"""Atari games, with the preprocessing of the DQN paper."""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from traxel.errors import UsageError, import_extra

VECTOR_OPTIONS = "frameskip", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"

_ATARI_ID = re.compile(r"(ale_py:)?(ALE/.+|\w+NoFrameskip-v\d)")
_FRAME_SKIP = 4
_MOST_NO_OPS = 30


def is_atari(env_id: str) -> bool:
    return bool(_ATARI_ID.fullmatch(env_id))


def register_games() -> None:
    ale_py = import_extra("ale_py", "atari", "An Atari game")
    import_extra("cv2", "atari", "An Atari game")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make_atari(
    env_id: str,
    frameskip: int | None = None,
    max_episode_steps: int | None = None,
    preprocessing: bool = True,
    **options: Any,
) -> gymnasium.Env[Any, Any]:
    """Returns whole games with raw rewards, seen as single grey frames of 84x84.

    Each step repeats its action for `frameskip` frames and shows the brighter of the last two. A game starts with up
    to 30 frames of doing nothing, if it has that action. Whether actions stick is up to the id. The other options
    are ALE's. Without `preprocessing`, it is ALE's game just as Gymnasium makes it.
    """
    register_games()
    if not preprocessing:
        options |= {} if frameskip is None else {"frameskip": frameskip}
        return gymnasium.make(env_id, max_episode_steps, **{"disable_env_checker": True, **options})
    frameskip = _FRAME_SKIP if frameskip is None else frameskip
    if options.get("obs_type", "grayscale") != "grayscale":
        raise UsageError("An Atari id gives grey frames. For another obs_type, add 'preprocessing': False.")
    game = gymnasium.make(env_id, **{"obs_type": "grayscale", "disable_env_checker": True, **options}, frameskip=1)
    can_wait = game.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    env = AtariPreprocessing(game, noop_max=_MOST_NO_OPS if can_wait else 0, frame_skip=frameskip)
    env.metadata = {**game.metadata, "render_fps": 60 / frameskip}
    return TimeLimit(env, max_episode_steps) if max_episode_steps else env


def vector_options(env_id: str, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the arguments of `AleGames`, or None if only single games can be what is asked for."""
    spec = gymnasium.spec(env_id.rpartition(":")[2])
    options = {**spec.kwargs, "frameskip": _FRAME_SKIP, **kwargs}
    is_plain = spec.entry_point == "ale_py.env:AtariEnv" and not (spec.max_episode_steps or spec.additional_wrappers)
    return options if is_plain and "game" not in kwargs and options.keys() <= {"game", *VECTOR_OPTIONS} else None


class AleGames(VectorEnv[Any, Any, Any]):
    """The games of `make_atari` in ALE's own vector environment, which steps them on several threads.

    It cannot save its state, but a game's seed and actions replay it exactly. ALE would reset an ended game in its
    next step. It is always told to first, so its autoreset never acts.
    """

    autoreset_mode = AutoresetMode.DISABLED

    def __init__(self, n_envs: int, **options: Any) -> None:
        ale_py = import_extra("ale_py", "atari", "An Atari game")
        no_extras = {"stack_num": 1, "reward_clipping": False, "use_fire_reset": False}
        self._games = ale_py.AtariVectorEnv(num_envs=n_envs, noop_max=_MOST_NO_OPS, **no_extras, **options)
        self.num_envs, self.metadata = n_envs, {"autoreset_mode": self.autoreset_mode}
        self.max_episode_steps = options.get("max_num_frames_per_episode")  # A step takes a frame at least.
        self.single_observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
        self.single_action_space = self._games.single_action_space
        self.observation_space = batch_space(self.single_observation_space, n_envs)
        self.action_space = self._games.action_space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`seed` has an entry for every game."""
        seeds = np.array(seed)[options["reset_mask"] if options else ...]
        frames, info = self._games.reset(seed=seeds, options=options)
        return frames[:, 0], info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        frames, rewards, terminated, truncated, info = self._games.step(actions)
        return frames[:, 0], rewards, terminated, truncated, info

    def close_extras(self, **options: Any) -> None:
        del self._games  # Its threads end with it.
