import contextlib

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList

from traxel.rl.envs.registry import EnvSettings, open_env

pytestmark = pytest.mark.slow


@pytest.fixture
def ale_py():
    return pytest.importorskip("ale_py")


@pytest.mark.parametrize("game", ["Backgammon", "VideoCheckers"])
def test_a_game_without_an_action_that_does_nothing(ale_py, game):
    with contextlib.closing(open_env(f"ALE/{game}-v5", EnvSettings(n_envs=1))) as env:
        env.reset(np.ones(1, bool), np.zeros(1, int))
        frames = env.step(np.zeros(1, int)).observation
        assert (frames.shape, frames.any()) == ((1, 84, 84), True)
        assert env.time_limit() == 108_000


def test_each_vector_environment_has_its_own_mode(ale_py):
    modes = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP
    same, later = (
        ale_py.AtariVectorEnv("pong", 2, autoreset_mode=mode, max_num_frames_per_episode=40, noop_max=0)
        for mode in modes
    )
    for env, has_reset_step in (DictInfoToList(same), False), (later, True):
        group = open_env(env, EnvSettings())
        group.reset(np.ones(2, bool), np.zeros(2, int))
        while not group.step(np.zeros(2, int)).truncated.any():
            pass
        group.reset(np.array([True, False]), np.zeros(2, int))
        assert (group.step(np.zeros(2, int)).is_reset is not None) == has_reset_step
