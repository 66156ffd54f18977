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
