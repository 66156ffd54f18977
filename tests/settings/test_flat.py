"""Groups of settings, given as flat keywords or whole."""

from __future__ import annotations

import dataclasses
import inspect
from typing import TYPE_CHECKING

import pytest

from traxel.errors import UsageError
from traxel.settings.checks import Count, Fraction, Settings
from traxel.settings.flat import flat_settings

if TYPE_CHECKING:
    import gymnasium


@dataclasses.dataclass(frozen=True)
class Inner(Settings):
    size: Count = 1


@dataclasses.dataclass(frozen=True)
class Outer(Settings):
    inner: Inner
    gamma: Fraction = 0.5


@flat_settings
def receive(env: gymnasium.Env | None = None, shared: Outer | None = None):
    return shared


def test_an_optional_group_is_given_flat_or_whole_and_always_arrives():
    whole = Outer(Inner(2), 0.25)
    assert list(inspect.signature(receive).parameters) == ["env", "shared", "size", "gamma"]
    assert receive() == receive(None, None) == Outer(Inner(1), 0.5)
    assert receive(size=3) == Outer(Inner(3), 0.5)
    assert receive(None, whole) is receive(shared=whole) is whole
    assert receive(None, whole, size=3) == receive(shared=whole, size=3) == Outer(Inner(3), 0.25)


def test_an_optional_group_is_checked_however_it_is_given():
    with pytest.raises(UsageError, match="gamma must be a number from 0 to 1"):
        receive(None, Outer(Inner()), gamma=2)
    with pytest.raises(UsageError, match=r"shared must be of the type Outer, but is 0.9"):
        receive(None, 0.9)
    with pytest.raises(UsageError, match=r"receive has no setting 'gama'.*gamma"):
        receive(gama=0.9)


def test_a_function_with_flat_settings_can_pass_other_keywords_on():
    @flat_settings
    def pass_on(*args, inner: Inner, **others):
        return inner, receive(*args, **others)

    assert pass_on(None, size=4, gamma=1) == (Inner(4), Outer(Inner(1), 1.0))
