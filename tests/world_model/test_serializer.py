import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from traxel import UsageError
from traxel.models.world.fitting import range_of
from traxel.models.world.serializer import Serializer, interleave


def test_digits_come_most_significant_first_and_decode_to_the_centre():
    serializer = Serializer(spaces.Box(np.float32([0, -50, 7]), np.float32([1, 50, 7])), vocab_size=10)
    symbols = jax.jit(serializer.serialize)(np.array([[0.372, 50, 7], [-9, -49.5, 7]]))
    assert symbols.tolist() == [[3, 7, 9, 9, 0, 0], [0, 0, 0, 0, 0, 0]]
    np.testing.assert_allclose(
        jax.jit(serializer.deserialize)(symbols), [[0.375, 49.5, 7], [0.005, -49.5, 7]], rtol=1e-6
    )
    assert serializer.significance_map.tolist() == [0, 1] * 3


@settings(max_examples=15)
@given(
    low=st.floats(-100, 100),
    width=st.floats(0.1, 100),
    base=st.integers(2, 20),
    precision=st.integers(1, 3),
    shares=st.lists(st.floats(0, 1), min_size=4, max_size=4),
)
def test_a_round_trip_stays_within_half_a_bin(low, width, base, precision, shares):
    serializer = Serializer(spaces.Box(-np.inf, np.inf, (2, 2)), base, precision, (low, low + width))
    values = low + width * np.reshape(shares, (1, 2, 2))
    symbols = serializer.serialize(values)
    assert 0 <= symbols.min() <= symbols.max() < base
    assert abs(serializer.deserialize(symbols) - values).max() <= width / base**precision / 2 + 1e-4


@pytest.mark.parametrize(
    "space", [spaces.Discrete(5, start=-2), spaces.MultiDiscrete([[2, 5], [1, 3]], start=[[7, 0], [0, -1]])]
)
def test_choices_come_back_exactly(space):
    space.seed(0)
    values, serializer = np.array([space.sample() for _ in range(30)]), Serializer(space, 5)
    symbols = serializer.serialize(values)
    assert (symbols.min(), symbols.max()) == (0, 4)
    np.testing.assert_array_equal(serializer.deserialize(symbols), values)


def test_only_unbounded_sides_are_fitted_and_a_given_range_wins():
    space = spaces.Box(np.float32([-np.inf, 0, -np.inf]), np.float32([np.inf, np.inf, np.inf]))
    serializer = Serializer(space, 2, 1, [None, None, (0, 8)])
    serializer = serializer.within(range_of([[0, 10, 100], [10, 20, 200]], serializer.value_range))
    assert serializer.deserialize(np.array([[0] * 3, [1] * 3])).tolist() == [[2, 5.25, 2], [8, 15.75, 6]]


def test_interleaving_starts_with_0_and_drops_the_first_action():
    actions, observations = np.array([[[90, 91], [3, 4]]]), np.array([[[1], [5]]])
    assert interleave(actions, observations).tolist() == [[0, 1, 3, 4, 5]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Serializer(spaces.Discrete(9), 8), "needs 9"),
        (lambda: Serializer(spaces.Box(-np.inf, 0), 8).serialize([0]), "is unbounded"),
        (lambda: Serializer(spaces.Box(0, 1), 1024, 3), "1,048,576 bins"),
        (lambda: Serializer(spaces.Box(0, 1, (3,)), 8, 1, [(0, 1)] * 2), "2 ranges, for 3 values"),
        (lambda: Serializer(spaces.Box(0, 1), 8, 1, (1, 0)), r"must be \(low, high\)"),
        (lambda: Serializer(spaces.Dict(), 8), "FlattenObservation"),
    ],
)
def test_bad_serializers(build, message):
    with pytest.raises(UsageError, match=message):
        build()
