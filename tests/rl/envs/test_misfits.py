"""An observation outside its space gets one verdict: in training and in play, on the host and compiled."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.runs import small_ppo
from traxel import UsageError
from traxel.rl import CompiledEnv, EnvStep
from traxel.rl.envs.registry import EnvSettings, open_env

BYTES = spaces.Box(0, 255, (2,), np.uint8)
SPACE = spaces.Dict(
    bounded=spaces.Box(-1, 1, (2,)),
    bytes=BYTES,
    choice=spaces.Discrete(3, start=-1),
    counts=spaces.Box(0, 9, (2,), np.int64),
    switches=spaces.MultiBinary(2),
)
MISFITS = [
    ("bytes", 0.9, "float32 0.9 where uint8 is due"),
    ("bytes", 300, "float32 300(.0)? where uint8 is due"),
    ("choice", 2, r"2 is not in Discrete\(3, start=-1\)"),
    ("counts", 0.5, "float32 0.5 where int64 is due"),
    ("switches", 2, r"2 is not in MultiBinary\(2\)"),
]


def observation(xp, name=None, value=0.0):
    return {key: xp.full(leaf.shape, value * (key == name), xp.float32) for key, leaf in SPACE.items()}


class EndsOn(gymnasium.Env):
    """Observes zeros as floats, but for the last of its three observations."""

    observation_space, action_space = SPACE, spaces.Discrete(2)

    def __init__(self, name=None, value=0.0):
        self.name, self.value = name, value

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return observation(np), {}

    def step(self, action):
        self.time += 1
        return observation(np, self.name, self.value * (self.time == 2)), 1.0, self.time == 2, False, {}


class CompiledEndsOn(CompiledEnv):
    observation_space, action_space, __init__ = SPACE, EndsOn.action_space, EndsOn.__init__

    def reset(self, key):
        return jnp.int32(0), observation(jnp)

    def step(self, time, action, key):
        return EnvStep(time + 1, observation(jnp, self.name, self.value * (time == 1)), 1.0, time == 1)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    with small_ppo(EndsOn, folder) as trainer:
        trainer.save()
    return traxel.load_policy(folder)


@pytest.mark.parametrize(("name", "value", "message"), MISFITS)
def test_what_the_spaces_type_cannot_hold_is_refused_everywhere(policy, tmp_path, name, value, message):
    with pytest.raises(UsageError, match=message):
        policy(observation(np, name, value))
    with pytest.raises(UsageError, match=message):
        policy.record(tmp_path / "played", EndsOn(name, value))
    for env in EndsOn, CompiledEndsOn:
        with pytest.raises(UsageError, match=message):
            policy.evaluate(env(name, value), n_episodes=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("env", [EndsOn, CompiledEndsOn])
def test_training_stops_at_a_final_observation_outside_the_space(env):
    with small_ppo(lambda: env("choice", 2)) as trainer, pytest.raises(UsageError, match="2 is not in Discrete"):
        trainer.run(16)


@pytest.mark.parametrize("env", [EndsOn, CompiledEndsOn])
def test_a_box_is_not_held_to_its_bounds(policy, env):
    assert policy.evaluate(env("counts", 70.0), n_episodes=1).returns == [2]


def test_fractions_for_bytes_are_refused_as_a_compiled_environment_opens():
    class Dim(CompiledEndsOn):
        observation_space = BYTES

        def reset(self, key):
            return (), jnp.full(2, 0.9)

        def step(self, state, action, key):
            return EnvStep((), jnp.full(2, 0.9), 0.0, False)

    with pytest.raises(UsageError, match=r"float32 0\.9 where uint8 is due"):
        open_env(Dim, EnvSettings())


def test_traced_floats_are_not_cut_to_whole_numbers(policy):
    with pytest.raises(UsageError, match="float32 where uint8 is due"):
        jax.eval_shape(lambda seen: policy.step(None, seen), observation(np, "bytes", 0.9))
