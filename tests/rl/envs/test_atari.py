import contextlib

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList

from tests.support.resumable import TINY_CNN
from tests.support.runs import small_ppo
from traxel import UsageError
from traxel.rl.envs.host import atari
from traxel.rl.envs.registry import EnvSettings, env_backend_of, open_env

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


def test_ales_vector_environment_plays_the_games_that_single_ones_do(ale_py, monkeypatch):
    monkeypatch.setattr(atari, "_MOST_NO_OPS", 0)  # Each draws their number in its own way.
    kwargs = {"frameskip": 3, "max_num_frames_per_episode": 1200}
    settings = [EnvSettings(n_envs=2, env_backend=name, env_kwargs=kwargs) for name in ("ale", "gymnasium")]
    groups, rng = [open_env("BreakoutNoFrameskip-v4", each) for each in settings], np.random.default_rng(0)
    done, seen = np.ones(2, bool), np.zeros(4)
    for _ in range(450):
        if done.any():
            np.testing.assert_array_equal(*(group.reset(done, np.arange(2)) for group in groups))
        actions = rng.integers([4, 1])  # The second never starts the ball, and so is cut.
        vector, single = (group.step(actions) for group in groups)
        np.testing.assert_equal(vector[1:], single[1:])
        done = single.terminated | single.truncated
        np.testing.assert_array_equal(vector.observation[~done], single.observation[~done])
        seen += [x.sum() for x in (single.reward, single.terminated, single.truncated, single.lost_life)]
    assert seen.all()
    assert [group.time_limit() for group in groups] == [1200, 1200]


def test_a_seed_and_actions_replay_a_game_with_sticky_actions_whatever_came_before(ale_py):
    group, actions = (
        open_env("ALE/SpaceInvaders-v5", EnvSettings(n_envs=2)),
        np.random.default_rng(0).integers(6, size=99),
    )
    group.reset(np.ones(2, bool), np.array([7, 8]))
    first = np.array([group.step(np.array([action, action])).observation for action in actions])
    group.reset(np.array([False, True]), np.array([0, 7]))
    again = np.array([group.step(np.array([0, action])).observation[1] for action in actions])
    assert (np.array_equal(again, first[:, 0]), np.array_equal(again, first[:, 1])) == (True, False)


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({}, "ale"),
        ({"n_envs": 1}, "gymnasium"),
        ({"env_kwargs": {"difficulty": 1}}, "gymnasium"),
        ({"new_env_per_episode": True}, "gymnasium"),
    ],
)
def test_several_plain_games_get_the_vector_environment(ale_py, settings, backend):
    with contextlib.closing(open_env("ALE/Pong-v5", EnvSettings(**{"n_envs": 2} | settings))) as group:
        assert env_backend_of(group) == backend


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "not that kind"),
        ("ALE/Pong-v5", {"env_kwargs": {"difficulty": 1}}, "only env_kwargs are frameskip"),
        ("ALE/Pong-v5", {"n_workers": 1}, "n_workers cannot apply"),
        ("ALE/Pong-v5", {"n_envs": 100_000}, "n_envs must be"),
        ("ALE/Pnog-v5", {}, "ALE/Pong-v5"),
    ],
)
def test_what_the_vector_environment_cannot_do_is_refused(ale_py, env, settings, message):
    with pytest.raises(UsageError, match=message):
        open_env(env, EnvSettings(**{"n_envs": 1, "env_backend": "ale"} | settings))


def test_a_run_that_began_on_single_games_stays_on_them(ale_py, tmp_path, caplog):
    with small_ppo("ALE/Pong-v5", tmp_path, model=TINY_CNN, env_backend="gymnasium") as trainer:
        trainer.run(16)
    with small_ppo("ALE/Pong-v5", tmp_path, model=TINY_CNN) as trainer:
        assert (trainer.settings["env_backend"], "inexact" in caplog.text) == ("gymnasium", False)
