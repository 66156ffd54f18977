import gymnasium
import jax
import numpy as np
import pytest

from traxel.rl.envs.registry import EnvSettings, open_env


@pytest.fixture(scope="module")
def port():
    return open_env("traxel/Catch-v0", EnvSettings())


@pytest.mark.parametrize("plan", ["follow", "flee"])
def test_the_rules_hold_in_the_environment_and_in_its_port(port, plan):
    env, step = gymnasium.make("traxel/Catch-v0", render_mode="rgb_array"), jax.jit(port.step)
    assert (port.observation_space, port.action_space) == (env.observation_space, env.action_space)
    for seed in range(20):
        frame, _ = env.reset(seed=seed)
        column, paddle, state = frame[0].argmax(), 5, np.array(env.unwrapped.state)
        for row in range(1, 10):
            move = np.sign(column - paddle) if plan == "follow" else -1 if column >= 5 else 1
            paddle = np.clip(paddle + move, 0, 9)
            frame, reward, terminated, *_ = env.step(move + 1)
            assert {*map(tuple, np.argwhere(frame == 255))} == {(row, column, 0), (9, paddle, 0)}
            assert (reward, terminated) == ((0, False) if row < 9 else (1 if plan == "follow" else -1, True))
            state, *ours = step(state, move + 1, jax.random.key(0))[:4]
            np.testing.assert_array_equal(ours[0], frame, strict=True)
            assert ours[1:] == [reward, terminated]
    assert env.render()[-1, 16 * paddle].tolist() == [255, 255, 255]


def test_the_ports_ball_starts_in_any_column(port):
    frames = np.asarray(jax.vmap(port.reset)(jax.random.split(jax.random.key(0), 2000))[1])
    expected = np.zeros((10, 10))
    expected[0], expected[9, 5] = 0.1, 1
    np.testing.assert_allclose(frames.mean(axis=0)[..., 0] / 255, expected, atol=0.03)
