import functools
import inspect

import optax
import pytest

from tests.support.runs import small_ppo
from traxel import UsageError, models, rl
from traxel.settings import checks
from traxel.settings.describe import describe
from traxel.trainer import linear_decay


def test_every_group_shows_flat_in_the_signature():
    parameters = inspect.signature(rl.PPO).parameters
    defaults = {name: parameters[name].default for name in ("gamma", "two_towers", "n_workers", "save_every_n")}
    assert defaults == {"gamma": 0.99, "two_towers": True, "n_workers": 0, "save_every_n": None}


POSTPONED = """
from __future__ import annotations
import dataclasses
from typing import TYPE_CHECKING
from traxel import extend
if TYPE_CHECKING:
    from collections.abc import Callable
    from traxel.extend import NonNegative

def define():
    from traxel.extend import Fraction

    @dataclasses.dataclass(frozen=True)
    class Inner(extend.Settings):
        gamma: Fraction = 0.9
        hook: Callable[[], None] | None = None

    @dataclasses.dataclass(frozen=True)
    class Outer(extend.Settings):
        inner: Inner
        weight: {weight} = 1.0

    class Trainer:
        @extend.flat_settings
        def __init__(self, env: Callable, *, settings: Outer):
            self.values = extend.flat_values(settings)

    return Trainer
"""


def test_postponed_annotations_change_nothing():
    exec(POSTPONED.format(weight="extend.NonNegative"), module := {"__name__": __name__})
    trainer_class = module["define"]()
    assert trainer_class(None, gamma=0.5).values == {"gamma": 0.5, "hook": None, "weight": 1.0}
    for name, value in [("gamma", 7.0), ("weight", -1)]:
        with pytest.raises(UsageError, match=f"{name} must be a number"):
            trainer_class(None, **{name: value})


def test_a_check_that_only_a_type_checker_imports_is_not_skipped():
    exec(POSTPONED.format(weight="NonNegative"), module := {"__name__": __name__})
    with pytest.raises(UsageError, match=r"gives weight the type NonNegative, .* not under TYPE_CHECKING"):
        module["define"]()


def test_a_whole_float_counts_as_an_integer():
    assert repr(checks.check_count("steps", 1e6)) == "1000000"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "PPO has no setting 'gama'. Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be a number from 0 to 1, but is 1.5"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"n_envs": 1.5}, "n_envs must be a whole number, 1 or more"),
        ({"n_envs": True}, "n_envs must be a whole number"),
        ({"random_seed": -1}, "random_seed must be a whole number, 0 or more"),
        ({"two_towers": "yes"}, "two_towers must be True or False"),
        ({"env_backend": "gymnasiun"}, "Did you mean 'gymnasium'"),
        ({"eval_temperatures": (0, -1)}, "Each of eval_temperatures must be"),
        ({"learning_rate": -1}, "learning_rate must be a number, 0 or more"),
        ({"learning_rate": lambda step: 1 if step else 2}, "that JAX can trace"),
        ({"init_checkpoint": "C:\new"}, "control character"),
        ({"snapshot_dir": "memory://bucket/run"}, "local path"),
        ({"init_prefixes": []}, "init_prefixes must be"),
        ({"n_devices": 99}, "n_devices is 99, but JAX sees only"),
    ],
)
def test_bad_values_are_refused_by_name(settings, message):
    with pytest.raises(UsageError, match=message):
        small_ppo(**settings)


@pytest.mark.parametrize(
    ("value", "description"),
    [
        ((1, "a", None), [1, "a", None]),
        (optax.adam, "adam"),
        (functools.partial(optax.adam, eps=0.5), "adam(eps=0.5)"),
        (linear_decay(1, 10), "linear_decay(decay_steps=10, final_value=0.0, initial_value=1.0)"),
        (object(), "object"),
    ],
)
def test_descriptions_hold_values_and_no_addresses(value, description):
    assert describe(value) == description


@pytest.mark.parametrize("make", [optax.adam, lambda rate: optax.warmup_cosine_decay_schedule(0, rate, 2, 100)])
def test_numbers_deep_in_optax_closures_tell_settings_apart(make):
    assert describe(make(0.1)) == describe(make(0.1)) != describe(make(0.2))


def test_a_module_is_described_by_its_fields():
    assert describe(models.MLP((4, 2))).startswith("MLP(layer_widths=[4, 2], activation_fn='relu',")
