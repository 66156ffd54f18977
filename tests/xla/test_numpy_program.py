"""Acting in NumPy gives what the compiled policy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from traxel._xla.numpy_operations import _ELEMENTWISE
from traxel._xla.numpy_program import NumpyProgram
from traxel.models import MLP
from traxel.models.network import ACTIVATIONS
from traxel.rl.batches import stack_observations
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import PolicyAndValue

pytestmark = pytest.mark.smoke
VECTOR = spaces.Box(-3, 3, (3,))
MIXED = spaces.Dict(a=spaces.Box(0, 255, (2, 2), np.uint8), b=spaces.Discrete(3, start=-1), c=spaces.MultiBinary(2))
CASES = [
    *[(VECTOR, spaces.Discrete(4, start=2), activation) for activation in ACTIVATIONS],
    (MIXED, spaces.Box(-1, 2, (2, 2)), "tanh"),
    (VECTOR, spaces.MultiBinary(3), "relu"),
    (VECTOR, spaces.MultiDiscrete([3, 3]), "relu"),
]


@pytest.mark.parametrize(("observation_space", "action_space", "activation"), CASES)
def test_stock_policies(observation_space, action_space, activation):
    settings = BodySettings(MLP((8, 8), activation, out_activation=True), normalize_observations=True)
    network = PolicyAndValue(observation_space, action_space, settings)
    rng, actor = np.random.default_rng(0), network.actor()
    shapes = jax.eval_shape(network.init, jax.random.key(0))
    weights = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes[0])
    state = jax.tree.map(lambda leaf: rng.uniform(0.5, 1, leaf.shape).astype(np.float32), shapes[1])
    observation_space.seed(0)
    observations = stack_observations(observation_space, [observation_space.sample() for _ in range(40)])
    noise = np.asarray(actor.draw_noise(jax.random.key(1), (40,)))

    def act(fixed, observations, noise):
        return actor.act(*fixed, (), observations, noise)[0]

    program = NumpyProgram(act, (weights, state), observations, noise)
    assert program.is_usable
    ours, theirs = (
        program.bind((weights, state))(observations, noise),
        jax.jit(act)((weights, state), observations, noise),
    )
    for our, their in zip(ours, jax.device_get(theirs), strict=True):
        np.testing.assert_allclose(our, their, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", _ELEMENTWISE)
def test_each_elementwise_operation(name):
    operation = getattr(jax.lax, name)
    is_binary = getattr(_ELEMENTWISE[name], "nin", 1) == 2
    x, y = np.float32([0.25, 2, 2, -3]), np.float32([1, 2, -1, 0.5])

    def function(fixed, x):
        return operation(x, fixed) if is_binary else operation(x)

    np.testing.assert_allclose(
        NumpyProgram(function, y, x).bind(y)(x), np.asarray(function(y, x)), rtol=1e-6, strict=True
    )


def test_the_operations_on_masks():
    def function(fixed, x):
        return (x & fixed) | ~x.any(axis=1, keepdims=True), x.astype(np.float32).max(axis=1)

    fixed, x = np.array([[1, 0], [1, 0]], bool), np.array([[1, 1], [0, 0]], bool)
    allowed, largest = NumpyProgram(function, fixed, x).bind(fixed)(x)
    assert (allowed.tolist(), largest.tolist()) == ([[True, False], [True, True]], [1, 0])


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: jnp.sort(x),
        lambda w, x: x.astype(jnp.bfloat16) * 2,
        lambda w, x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda w, x: x @ jnp.ones((4, 100_000)),
    ],
)
def test_what_is_unknown_or_large_is_left_to_jax(function):
    assert not NumpyProgram(function, (), np.ones((2, 4), np.float32)).is_usable
