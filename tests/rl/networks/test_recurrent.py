"""PPO with memory: its layers, what it learns from, and what refuses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from gymnasium import spaces

import traxel
from tests.rl.networks.test_composition import ACTIONS, BODY, SEEN, random_variables
from tests.rl.networks.test_exported import Negated
from tests.support.compiled_envs import Probe
from tests.support.runs import small_awr, small_dqn, small_ppo
from tests.support.worlds import small_simple, tiny_serialized_policy
from traxel import UsageError
from traxel._xla.numpy_program import NumpyProgram
from traxel.rl.algorithms.ppo.recurrent import RecurrentPPOLearning
from traxel.rl.algorithms.ppo.settings import PPOSettings
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.rl.networks.recurrent import GRU, LSTM
from traxel.rl.types import Rollout
from traxel.trainer import Learner


class HiddenCoin(Probe):
    """Shows the coin at the first of three steps alone, and pays for naming it at the last."""

    def __init__(self):
        super().__init__(lambda coin, action, step: 1.0 * (step == 2) * (action == (coin > 0)), length=3)

    def step(self, state, action, key):
        result = super().step(state, action, key)
        return result._replace(observation=result.observation * jnp.array([0, 1]))


@pytest.mark.parametrize(
    ("layer", "cell", "gates"), [(GRU(3), linen.GRUCell(3), "rzn"), (LSTM(3), linen.LSTMCell(3), "ifog")]
)
def test_each_layer_computes_what_flaxs_does(layer, cell, gates):
    generator, n = np.random.default_rng(0), 3 * len(gates)
    kernel, recurrent, bias, x, output, held = (
        np.float32(generator.normal(size=shape)) for shape in [(2, n), (3, n), n, (5, 2), (5, 3), (5, 3)]
    )
    theirs, is_gru = {}, isinstance(layer, GRU)
    for gate, *parts in zip(gates, *(np.split(x, len(gates), -1) for x in (kernel, recurrent, bias)), strict=True):
        theirs |= {f"i{gate}": {"kernel": parts[0]}, f"h{gate}": {"kernel": parts[1], "bias": np.zeros(3, "f")}}
        theirs[f"{'i' if is_gru else 'h'}{gate}"]["bias"] = parts[2]
    _, expected = jax.jit(cell.apply)({"params": theirs}, output if is_gru else (held, output), x)
    weights, hidden = {"kernel": kernel, "recurrent_kernel": recurrent, "bias": bias}, {"output": output, "cell": held}
    in_numpy = NumpyProgram(layer.step, weights, hidden, x).bind(weights)
    np.testing.assert_allclose(in_numpy(hidden, x)["output"], expected, atol=1e-5)


@pytest.mark.parametrize("layer", [GRU(3), LSTM(3)])
def test_the_gradient_through_time_is_that_of_the_single_steps(layer):
    generator, resets = np.random.default_rng(0), np.array([[0, 1], [0, 0], [1, 0]], bool)
    shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), 2)), layer.initial_hidden(2), np.zeros((3, 2, 2))
    given = jax.tree.map(lambda leaf: np.float32(generator.normal(size=leaf.shape)), shapes)

    def unrolled(weights, hidden, features):
        return sum(
            jnp.sin(part).sum() for part in layer.unroll(weights, hidden, features.reshape(6, 2), resets).values()
        )

    def stepped(weights, hidden, features):
        total = 0
        for x, reset in zip(features, resets, strict=True):
            hidden = layer.step(weights, {name: part * ~reset[:, None] for name, part in hidden.items()}, x)
            total += sum(jnp.sin(part).sum() for part in hidden.values())
        return total

    gradients = jax.jit(lambda *x: [jax.grad(each, (0, 1, 2))(*x) for each in (unrolled, stepped)])(*given)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), *gradients)


def test_a_time_limit_is_valued_with_the_episodes_memory_and_the_next_episode_without():
    network = PolicyAndValue(SEEN, ACTIONS, BodySettings(BODY, memory="lstm", memory_size=3))
    weights, state = random_variables(network)
    state["value_scale"], infer = np.float32(1), jax.jit(network.infer)
    earlier, first, final, second, last = np.float32(np.random.default_rng(0).normal(size=(5, 1, 2)))

    def play(*observations):
        carry = network.actor().initial_carry(1)
        for observation in observations:
            outputs, carry = infer(weights, state, carry, observation)
        return outputs["value"].item(), carry

    rollout = Rollout(
        np.stack([first, second]),
        np.zeros((2, 1, 1), np.int32),
        np.zeros((2, 1), np.float32),
        terminated=np.zeros((2, 1), bool),
        truncated=np.array([[True], [False]]),
        next_observation=np.stack([final, last]),
        carry=play(earlier)[1],
    )
    learning = RecurrentPPOLearning(network, None, PPOSettings(gamma=0.5), n_envs=1)
    samples = jax.jit(learning.score)(Learner(weights, state, ()), rollout)
    expected = [
        0.5 * play(earlier, first, final)[0] - play(earlier, first)[0],
        0.5 * play(second, last)[0] - play(second)[0],
    ]
    np.testing.assert_allclose(samples.advantage, expected, atol=1e-5)


def test_it_learns_to_recall_and_the_loaded_policy_carries_the_state(tmp_path):
    sizes = {"n_envs": 16, "n_interactions_per_epoch": 128, "batch_size": 64, "memory_size": 8}
    with small_ppo(HiddenCoin(), tmp_path, memory="gru", two_towers=False, learning_rate=0.02, **sizes) as trainer:
        trainer.run(128 * 40)
    policy = traxel.load_policy(tmp_path)
    for observations in [[-1, 0], [1, 0]], [[0, 1]] * 2, [[0, 2]] * 2:
        actions = policy(np.float32(observations))
    assert actions.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (small_dqn, {}, "memory is for PPO"),
        (small_awr, {}, "memory is for PPO"),
        (small_simple, {}, "memory is for PPO"),
        (small_ppo, {"batch_size": 4}, "all 8 steps of some environments.*one of 8, 16"),
        (small_ppo, {"memory": None, "memory_size": 4}, "memory_size would be ignored"),
        (small_ppo, {"memory": "rnn"}, "gru"),
        (small_ppo, {"model": tiny_serialized_policy(observation_range=(-1, 1))}, "a memory of its own"),
    ],
)
def test_refusals(make, settings, message):
    with pytest.raises(UsageError, match=message):
        make("CartPole-v1", **{"memory": "gru"} | settings)


def test_a_subclass_whose_apply_would_be_passed_over_is_refused():
    with pytest.raises(UsageError, match="Override read_out"):
        Negated(SEEN, spaces.Discrete(2), BodySettings(memory="gru"))
