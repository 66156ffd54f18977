"""Heads are objects, masks reach the outputs alone, and `unroll` agrees with acting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from tests.support.worlds import tiny_serialized_policy
from traxel import UsageError
from traxel.models import MLP
from traxel.rl import masks
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.distributions import FORBIDDEN
from traxel.rl.networks.heads import INPUTS
from traxel.rl.networks.kinds import PolicyAndValue, QNetwork, rebuild_network

SEEN, ACTIONS = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
MASKED = masks.masked_space(SEEN, ACTIONS)
BODY = MLP((4,), "tanh", out_activation=True)


def random_variables(network):
    """Of the right shapes, with nothing compiled."""
    generator = np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0))
    return jax.tree.map(lambda leaf: generator.uniform(0.1, 1, leaf.shape).astype(leaf.dtype), shapes)


def test_a_head_may_take_the_action_and_read_the_encoder_alone():
    class Critic:
        tower = INPUTS

        def init(self, key, width):
            return jnp.ones(width)

        def apply(self, weights, features, action):
            return features @ weights + action

    network = PolicyAndValue(spaces.Discrete(5), ACTIONS, BodySettings(BODY))
    network.heads["critic"] = Critic()
    weights, state = random_variables(network)
    own = {"critic": weights["critic"]}
    features, _ = network.features(own, state, np.array([3, 1]))
    np.testing.assert_allclose(network.head("critic", own, features, 10), own["critic"][[3, 1]] + 10)


def test_the_latest_mask_of_a_window_holds_and_the_body_never_sees_it():
    body = BodySettings(BODY, normalize_observations=True, len_history_for_policy=2)
    plain, network = (PolicyAndValue(space, ACTIONS, body) for space in (SEEN, MASKED))
    variables, seen = random_variables(plain), np.float32([[[0.1, 0.2], [0.3, 0.4]]])
    expected = jax.jit(plain.apply)(*variables, seen)
    outputs = jax.jit(network.apply)(*variables, masks.join(seen, np.uint8([[[0, 1, 1], [1, 0, 1]]])))
    np.testing.assert_allclose(outputs.parameters, np.where([1, 0, 1], expected.parameters, FORBIDDEN), rtol=1e-6)
    np.testing.assert_allclose(outputs.value, expected.value, rtol=1e-6)
    observed = jax.eval_shape(network.observe, variables[1], masks.join(seen[0], np.ones((2, 3), np.uint8)))
    assert observed["normalizer"].mean.shape == (2,)


def test_no_override_undoes_a_mask():
    class Squashed(PolicyAndValue):
        def apply(self, weights, state, windows, key=None):
            outputs = super().apply(weights, state, windows, key)
            return outputs._replace(parameters=jnp.tanh(outputs.parameters))

    class Flat(PolicyAndValue):
        def read_out(self, weights, features, allowed):
            return jnp.zeros((1, 3)), None

    observations = masks.join(np.zeros((1, 2), np.float32), np.uint8([[0, 1, 0]]))
    for kind in Squashed, Flat:
        network = kind(MASKED, ACTIONS, BodySettings(BODY))
        parameters = jax.jit(network.apply)(*random_variables(network), windows=observations).parameters
        assert (np.asarray(parameters) == np.float32(FORBIDDEN)).tolist() == [[True, False, True]]


def test_a_dueling_network_counts_the_allowed_actions_alone():
    network = QNetwork(MASKED, ACTIONS, BodySettings(BODY), dueling=True)
    weights, state = random_variables(network)
    weights = jax.tree.map(np.zeros_like, weights)
    weights["policy_head"]["bias"], weights["value_head"]["bias"] = np.float32([1, 8, 3]), np.float32([10])
    observations = masks.join(np.zeros((2, 2), np.float32), np.uint8([[1, 0, 1], [0, 0, 0]]))
    q, value, _ = jax.jit(network.apply)(weights, state, observations)
    assert (q.tolist(), value.tolist()) == ([[9, np.float32(FORBIDDEN), 11], [7, 14, 9]], [11, 14])


@pytest.mark.parametrize(
    "settings", [{"len_history_for_policy": 3}, {"len_history_for_policy": 2, "memory": "gru", "memory_size": 3}]
)
def test_unroll_gives_what_acting_step_by_step_does(settings):
    network, generator = PolicyAndValue(MASKED, ACTIONS, BodySettings(BODY, **settings)), np.random.default_rng(0)
    variables, actor, infer = random_variables(network), network.actor(), jax.jit(network.infer)
    seen, allowed = generator.normal(size=(6, 2, 2)), generator.random((6, 2, 3)) < 0.7
    observations = masks.join(seen.astype(np.float32), allowed.astype(np.uint8))
    resets = np.array([[0, 0], [0, 0], [1, 0], [0, 0], [0, 1], [0, 1]], bool)
    carry = actor.initial_carry(2)
    unrolled = jax.device_get(jax.jit(network.unroll)(*variables, carry, observations, resets))
    for time, reset in enumerate(resets):
        step, (parameters, value, carries) = jax.tree.map(
            lambda leaf, time=time: leaf[time], (observations, (*unrolled[:2], unrolled.carries))
        )
        outputs, carry = infer(*variables, jax.jit(actor.forget)(carry, reset), step)
        np.testing.assert_allclose(parameters, outputs["action_parameters"], atol=1e-5)
        np.testing.assert_allclose(value * variables[1]["value_scale"], outputs["value"], atol=1e-5)
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), carries, carry)


def test_what_cannot_be_built_is_refused():
    with pytest.raises(UsageError, match="SerializedPolicy cannot take action masks"):
        PolicyAndValue(MASKED, ACTIONS, BodySettings(tiny_serialized_policy()))
    spec = PolicyAndValue(SEEN, ACTIONS, BodySettings(BODY)).spec()
    with pytest.raises(UsageError, match="no policy network of the kind 'later'"):
        rebuild_network(spec | {"heads": {"kind": "later"}})
