"""Atari games, with the preprocessing of the DQN paper."""

import re
from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from traxel.errors import UsageError, import_extra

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
    env_id: str, frameskip: int = _FRAME_SKIP, max_episode_steps: int | None = None, **options: Any
) -> gymnasium.Env[Any, Any]:
    """Returns whole games with raw rewards, seen as single grey frames of 84x84.

    Each step repeats its action for `frameskip` frames and shows the brighter of the last two. A game starts with up
    to 30 frames of doing nothing. Whether actions stick is up to the id. The other options are ALE's.
    """
    register_games()
    if options.get("obs_type", "grayscale") != "grayscale":
        raise UsageError("An Atari id gives grey frames. For another obs_type, pass a function that makes the game.")
    game = gymnasium.make(env_id, **{"obs_type": "grayscale", "disable_env_checker": True, **options}, frameskip=1)
    env = AtariPreprocessing(game, noop_max=_MOST_NO_OPS, frame_skip=frameskip)
    env.metadata = {**game.metadata, "render_fps": 60 / frameskip}
    return TimeLimit(env, max_episode_steps) if max_episode_steps else env
