import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from traxel import UsageError
from traxel.trainer import cosine_decay, linear_decay
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules import Clock

WEIGHTS = jnp.array([3.0, 4.0])


def bowl(weights):
    """Its gradient is the weights themselves."""
    return (weights**2).sum() / 2, None


def step_once(optimizer, step=0.0):
    return jax.jit(lambda w: optimizer.update(w, optimizer.init(w), Clock(jnp.float32(step)), bowl)[0])(WEIGHTS)


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (linear_decay(1e-3, 1000), {0: 1e-3, 400: 6e-4, 1000: 0, 2000: 0}),
        (linear_decay(1, 4e9, final_value=3), {1e9: 1.5, 5e9: 3}),
        (cosine_decay(2, 300, final_value=1), {0: 2, 100: 1.75, 150: 1.5, 300: 1, 999: 1}),
    ],
)
def test_schedules(schedule, values):
    assert {step: float(schedule(jnp.float32(step))) for step in values} == pytest.approx(values)


@pytest.mark.parametrize("sgd", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_the_rate_follows_the_trainers_step_and_not_the_count_of_updates(sgd):
    optimizer = Optimizer(sgd, optax.linear_schedule(1.0, 0.0, 1000), default_rate=9)
    np.testing.assert_allclose(step_once(optimizer, step=750), [2.25, 3.0], rtol=1e-6)


@pytest.mark.parametrize(("max_norm", "expected"), [(1.0, [2.4, 3.2]), (10.0, [0, 0])])
def test_gradients_are_clipped_by_global_norm(max_norm, expected):
    np.testing.assert_allclose(step_once(Optimizer(optax.sgd, 1.0, 9, max_norm)), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lamb", "lbfgs", "lion", "polyak_sgd", "rmsprop", "rprop"])
def test_optax_optimizers_give_what_they_give_alone(name):
    alone = optax.with_extra_args_support(getattr(optax, name)(0.1))
    extras = {"value": bowl(WEIGHTS)[0], "grad": WEIGHTS, "value_fn": lambda weights: bowl(weights)[0]}
    updates, _ = jax.jit(lambda w: alone.update(w, alone.init(w), w, **extras))(WEIGHTS)
    np.testing.assert_allclose(step_once(Optimizer(getattr(optax, name), 0.1, 9)), WEIGHTS + updates, rtol=1e-6)


def test_a_finished_transformation_brings_its_own_rate():
    chain = optax.chain(optax.clip(1.0), optax.sgd(0.5))
    np.testing.assert_allclose(step_once(Optimizer(chain, None, 9)), [2.5, 3.5])


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.sgd(0.5), "would be ignored"),
        (functools.partial(optax.sgd, learning_rate=0.5), "multiple values"),
        ("adam", "@optax.adam"),
        (functools.partial(optax.adam, b1="x"), "Check its arguments"),
        (optax.rprop, "reads its learning rate only at the start"),
    ],
)
def test_bad_optimizers(optimizer, message):
    with pytest.raises(UsageError, match=message):
        Optimizer(optimizer, linear_decay(1, 9), 9).init(WEIGHTS)
