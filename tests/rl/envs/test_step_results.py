"""Whatever `step` returns is read rightly, or refused in words that name it."""

import contextlib
import fractions

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support.envs import Counter
from tests.support.scripted_envs import NativeTracks
from traxel import UsageError
from traxel.rl.envs.registry import EnvSettings, open_env

SEEN = np.zeros(2, np.float32)


class Returns(Counter):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def reset(self, **options):
        return super().reset(**options)[0], {"lives": 3}

    def step(self, action):
        return self.result


def one_step(env, **settings):
    with contextlib.closing(open_env(env, EnvSettings(n_envs=2, **settings))) as group:
        group.reset(np.ones(2, bool), np.zeros(2, int))
        return group.step(np.zeros(2, int))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([SEEN, np.array([[2]]), np.array([True]), 0, None], (2, True, False)),
        ((SEEN, fractions.Fraction(1, 2), 0.0, 1.0, {}), (0.5, False, True)),
        ((SEEN, 2, np.array([True]), None), (2, True, False)),
        ((SEEN, 2, 1, {"TimeLimit.truncated": True}), (2, False, True)),
    ],
)
def test_an_unusual_result_with_one_meaning_is_read(result, expected):
    step = one_step(lambda: Returns(result))
    assert list(zip(step.reward, step.terminated, step.truncated, strict=True)) == [expected] * 2


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "`step` must return .* but gave None"),
        (SEEN, "but gave one ndarray"),
        (dict.fromkeys("abcde"), "but gave one dict"),
        ((SEEN, 1, False), "but gave 3 values"),
        ((SEEN, 1, False, False, {}, {}), "but gave 6 values"),
        ((SEEN, 1, False, True), "four values and no info"),
        ((SEEN, None, False, False, {}), "reward must be one number, but is None"),
        ((SEEN, "1", False, {}), "reward must be one number, but is '1'"),
        ((SEEN, {"a": 1}, False, {}), "reward must be one number, but is {'a': 1}"),
        ((SEEN, 1j, False, {}), "reward must be one number, but is 1j"),
        ((SEEN, [1, 2], False, {}), r"reward must be one number, but is \[1, 2\]"),
        ((SEEN, 1, None, False, {}), "terminated flag must be True or False, but is None"),
        ((SEEN, 1, "False", {}), "terminated flag must be True or False, but is 'False'"),
        ((SEEN, 1, np.ones(2, bool), {}), "terminated flag must be True or False, but is array"),
        ((SEEN, False, 0.5, {}), "terminated flag must be True or False, but is 0.5"),
        ((SEEN, 1, False, {}, {}), "truncated flag must be True or False, but is {}"),
        ((None, 1, False, {}), r"An observation does not fit .* shape \(\) where \(2,\) is due"),
        ((["1", "2"], 1, False, {}), "An observation does not fit .* text where float32 is due"),
    ],
)
def test_a_malformed_result_is_named(result, message):
    with pytest.raises(UsageError, match=message):
        one_step(lambda: Returns(result))


@pytest.mark.parametrize("result", [None, (SEEN, 1, False), (SEEN, 1, False, False, None)])
def test_one_that_gymnasium_trips_over_first_is_named_too(result, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Returns-v0", lambda: Returns(result), max_episode_steps=9)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for env in spec.id, lambda: SyncVectorEnv([lambda: Returns(result)] * 2):
        with pytest.raises(UsageError, match="`step` must return"):
            one_step(env)


def test_an_environments_own_error_keeps_its_type():
    class Breaks(Counter):
        def step(self, action):
            return np.zeros(2).reshape(3)

    for env in lambda: gymnasium.wrappers.TimeLimit(Breaks(), 9), lambda: SyncVectorEnv([Breaks] * 2):
        with pytest.raises(ValueError, match="cannot reshape") as raised:
            one_step(env)
        assert raised.type is ValueError


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros((2, 2)), [0, 0], [0, 0], {}), "A vector environment's `step` must return .* gave 4 values"),
        ((np.zeros((3, 2)), [0, 0], [0, 0], [0, 0], {}), "3 of them from 2 environments"),
        ((np.zeros((2, 2)), 1.0, [0, 0], [0, 0], {}), "reward must be one number for each of its 2 environments"),
        ((np.zeros((2, 2)), [0, 0], [0, 1], [0, 0], {}), r"last observation in info\['final_obs'\]"),
    ],
)
def test_a_vector_environments_malformed_result_is_named(result, message):
    env = NativeTracks(2, AutoresetMode.SAME_STEP)
    env.step = lambda actions: result
    with pytest.raises(UsageError, match=message):
        one_step(env)
