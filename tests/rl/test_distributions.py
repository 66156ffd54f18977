import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from traxel.rl.networks.distributions import FORBIDDEN, distribution_for

pytestmark = pytest.mark.smoke


def draw(space, parameters, temperature=1.0, n=20_000):
    distribution = distribution_for(space)
    noise = temperature * distribution.draw_noise(jax.random.key(0), (n,))
    return np.asarray(distribution.to_action(distribution.sample(jnp.tile(jnp.array(parameters), (n, 1)), noise)))


def measures(space, parameters, sample):
    distribution, batch = distribution_for(space), jnp.array([parameters])
    return distribution.log_prob(batch, jnp.array([sample])).item(), distribution.entropy(batch).item()


def test_choices_of_unequal_size():
    space, first, second = spaces.MultiDiscrete([2, 3], start=[5, -1]), [0.9, 0.1], [0.2, 0.3, 0.5]
    logits = np.log(first + second).tolist()
    entropy = stats.entropy(first) + stats.entropy(second)
    assert measures(space, logits, [1, 2]) == pytest.approx((np.log(0.1 * 0.5), entropy))
    actions = draw(space, logits)
    assert np.bincount(actions[:, 0] - 5) / 20_000 == pytest.approx(first, abs=0.015)
    assert np.bincount(actions[:, 1] + 1) / 20_000 == pytest.approx(second, abs=0.015)


@pytest.mark.parametrize(("temperature", "share"), [(0, 1), (0.5, 0.9), (1, 0.75)])
def test_temperature(temperature, share):
    assert draw(spaces.Discrete(2), np.log([0.25, 0.75]), temperature).mean() == pytest.approx(share, abs=0.015)
    assert draw(spaces.MultiBinary(1), [np.log(3)], temperature).mean() == pytest.approx(share, abs=0.015)


def test_switches():
    entropy = stats.bernoulli(0.75).entropy() + np.log(2)
    assert measures(spaces.MultiBinary(2), [np.log(3), 0], [False, True]) == pytest.approx((np.log(0.125), entropy))


def test_gaussian():
    space, normal = spaces.Box(-np.inf, np.inf, (2,)), stats.norm([1, -2], [0.5, 3])
    parameters = [1, -2, np.log(0.5), np.log(3)]
    expected = normal.logpdf([0.3, 4]).sum(), normal.entropy().sum()
    assert measures(space, parameters, [0.3, 4]) == pytest.approx(expected)
    actions = draw(space, parameters)
    np.testing.assert_allclose([actions.mean(axis=0), actions.std(axis=0)], [[1, -2], [0.5, 3]], atol=0.06)


def test_samples_span_a_bounded_range_and_are_clipped_to_it():
    space = spaces.Box(np.float32([-1, 100, 0]), np.float32([1, 200, np.inf]))
    samples = jnp.array([[1.7, 0.5, 7], [-0.25, -3, -7]])
    assert distribution_for(space).to_action(samples).tolist() == [[1, 175, 7], [-0.25, 100, 0]]


@given(st.floats(-1e3, 1e3), st.floats(0.01, 1e3), st.sampled_from(["f2", "f4", "f8", "i2", "i8"]), st.floats(width=32))
def test_any_sample_becomes_an_action_inside_the_box(low, width, dtype, sample):
    space = spaces.Box(np.array([low]).astype(dtype), np.array([low + width]).astype(dtype), dtype=np.dtype(dtype).type)
    actions = np.asarray(distribution_for(space).to_action(jnp.array([[sample], [-9.0], [9.0]]))).astype(dtype)
    assert all(action in space for action in actions)


MIXED = spaces.Dict(
    [
        ("tools", spaces.Tuple([spaces.Box(0, 10, ()), spaces.MultiBinary(1)])),
        ("gear", spaces.Discrete(2, start=5)),
        ("aim", spaces.Box(-np.inf, np.inf, (1,))),
    ]
)
# The outputs of aim, gear and the tools, then the log standard deviations of the two Boxes.
MIXED_PARAMETERS = [2, np.log(0.25), np.log(0.75), 0.2, np.log(4), np.log(3), np.log(0.1)]


def test_the_parts_of_a_dict_are_independent():
    aim, gear, lever, switch = stats.norm(2, 3), stats.bernoulli(0.75), stats.norm(0.2, 0.1), stats.bernoulli(0.8)
    log_prob = aim.logpdf(-1) + gear.logpmf(1) + lever.logpdf(0.4) + switch.logpmf(0)
    entropy = sum(part.entropy() for part in (aim, gear, lever, switch))
    assert measures(MIXED, MIXED_PARAMETERS, [-1, 1, 0.4, 0]) == pytest.approx((log_prob, entropy))
    distribution, parameters = distribution_for(MIXED), jnp.tile(jnp.array(MIXED_PARAMETERS), (20_000, 1))
    play = jax.jit(lambda key: distribution.sample(parameters, distribution.draw_noise(key, (20_000,))))
    samples = play(jax.random.key(0))
    actions = jax.device_get(jax.jit(distribution.to_action)(samples))
    columns = np.array([actions["aim"][:, 0], actions["gear"], actions["tools"][0], actions["tools"][1][:, 0]])
    np.testing.assert_allclose(columns.mean(axis=1), [2, 5.75, 6, 0.8], atol=0.06)
    np.testing.assert_allclose(columns.std(axis=1), [3, 0.75**0.5 / 2, 0.5, 0.4], rtol=0.03)
    np.testing.assert_allclose(np.corrcoef(columns), np.eye(4), atol=0.03)
    np.testing.assert_allclose(distribution.to_sample(actions), samples, atol=1e-6)


def test_only_the_bounded_parts_of_a_dict_overshoot():
    assert distribution_for(MIXED).overshoot(jnp.array([[9.0, 9, 9, -4, 9, 9, 9]])).item() == 4.5


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.75), (1e9, 0.5), (1e35, 0.5)])
def test_a_forbidden_option_is_drawn_at_no_temperature(temperature, share):
    distribution = distribution_for(spaces.MultiDiscrete([3, 2]), is_masked=True)
    parameters = jnp.tile(jnp.array([FORBIDDEN, 0, np.log(3), FORBIDDEN, -50]), (20_000, 1))
    noise = temperature * distribution.draw_noise(jax.random.key(0), (20_000,))
    first, second = np.asarray(distribution.sample(parameters, noise)).T
    assert (first.min(), second.min()) == (1, 1)
    assert (first == 2).mean() == pytest.approx(share, abs=0.015)
    assert distribution.entropy(parameters[:1]).item() == pytest.approx(stats.entropy([0.25, 0.75]))
