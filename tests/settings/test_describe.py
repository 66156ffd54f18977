import dataclasses
import functools

import numpy as np
import pytest

from traxel.settings.describe import describe, is_described_by


@dataclasses.dataclass
class Network:
    width: object = 1
    added_later: int = 0


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [{"Callback": {"lengths": [(1, n)]}}],
        lambda n: range(n),
        lambda n: {n, 0},
        lambda n: functools.partial(max, weights=np.full(3, n)),
        lambda n: np.full(1000, n),
    ],
)
def test_a_change_shows_wherever_it_lies(make):
    assert (is_described_by(make(2), describe(make(2))), is_described_by(make(3), describe(make(2)))) == (True, False)


@pytest.mark.parametrize(
    ("value", "stored", "is_same"),
    [
        ([{"a": (1, 2)}], [{"a": "tuple"}], True),
        (Network(np.ones(2)), "Network(width='ndarray', added_later=0)", True),
        (Network(2), "Network(width=2)", True),
        (Network(2, added_later=1), "Network(width=2)", False),
        (Network(3), "Network(width=2)", False),
        ("dict", "list", False),
    ],
)
def test_what_an_earlier_release_left_out_is_no_change(value, stored, is_same):
    assert is_described_by(value, stored) == is_same
