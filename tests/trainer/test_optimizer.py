import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from traxel import UsageError
from traxel.trainer import cosine_decay, linear_decay
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.schedules.scheduled import Clock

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


def test_the_gradients_norm_counts_leaves_of_every_size():
    weights = {"large": jnp.full((100, 100), 0.03), "small": jnp.full((2, 2), 2.0), "number": jnp.float32(12)}
    optimizer, clock = Optimizer(optax.sgd, 1.0, 9), Clock(jnp.float32(0))

    def loss(weights):
        return sum(bowl(leaf)[0] for leaf in weights.values()), None

    metrics = optimizer.update(weights, optimizer.init(weights), clock, loss)[3]
    assert metrics["gradients_l2"] == pytest.approx(13, rel=1e-5)  # The leaves' own are 3, 4 and 12.


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lamb", "lbfgs", "lion", "polyak_sgd", "rmsprop", "rprop"])
def test_optax_optimizers_give_what_they_give_alone(name):
    alone = optax.with_extra_args_support(getattr(optax, name)(0.1))
    extras = {"value": bowl(WEIGHTS)[0], "grad": WEIGHTS, "value_fn": lambda weights: bowl(weights)[0]}
    updates, _ = jax.jit(lambda w: alone.update(w, alone.init(w), w, **extras))(WEIGHTS)
    np.testing.assert_allclose(step_once(Optimizer(getattr(optax, name), 0.1, 9)), WEIGHTS + updates, rtol=1e-6)


def test_a_finished_transformation_brings_its_own_rate():
    chain = optax.chain(optax.clip(1.0), optax.sgd(0.5))
    np.testing.assert_allclose(step_once(Optimizer(chain, None, 9)), [2.5, 3.5])


def descend(optimizer, weights, n_steps, slots=None):
    def loss(weights):
        return optax.tree.norm(weights, squared=True) / 2, None

    update = jax.jit(lambda weights, slots, step: optimizer.update(weights, slots, Clock(step), loss)[:2])
    slots = jax.jit(optimizer.init)(weights) if slots is None else slots
    for step in range(n_steps):
        weights, slots = update(weights, slots, np.float32(step))
    return weights


def test_each_injected_hyperparameter_keeps_its_own_relation_to_the_rate():
    def two_rates(rate):
        sgd, decay = optax.inject_hyperparams(optax.sgd), optax.inject_hyperparams(optax.add_decayed_weights)
        parts = {"body": sgd(0.01 * rate), "head": sgd(rate), "decayed": optax.chain(decay(rate), sgd(0.1))}
        return optax.partition(parts, {name: name for name in parts})

    optimizer = Optimizer(two_rates, lambda step: 0.5 / (1 + step), 9)
    weights = descend(optimizer, dict.fromkeys(["body", "head", "decayed"], np.float32(1)), 2)
    assert weights == pytest.approx({"body": 0.995 * 0.9975, "head": 0.5 * 0.75, "decayed": 0.85 * 0.875})


def test_a_new_injected_rate_takes_effect_on_old_slots():
    old, new = (Optimizer(optax.inject_hyperparams(optax.sgd)(rate), None, 9) for rate in (0.5, 0.25))
    np.testing.assert_allclose(descend(new, WEIGHTS, 1, old.init(WEIGHTS)), [2.25, 3])


def test_multi_steps_passes_the_loss_on():
    def accumulating(rate):
        plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, rtol=0.99)
        return optax.MultiSteps(optax.chain(optax.sgd(rate), plateau), 2)

    # Of two updates, the second finds the loss fallen too little, and has half the rate.
    np.testing.assert_allclose(descend(Optimizer(accumulating, 0.5, 9), WEIGHTS, 4), WEIGHTS * 0.5 * 0.75)


def test_lookahead_gives_the_slow_weights_at_each_sync():
    optimizer = Optimizer(lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5), 0.5, 9)
    np.testing.assert_allclose(descend(optimizer, WEIGHTS, 4), WEIGHTS * ((1 + 0.5**2) / 2) ** 2)


@pytest.mark.parametrize(
    ("sgd", "logged"),
    [
        (functools.partial(optax.sgd, learning_rate=0.25), 0.25),
        (functools.partial(optax.sgd, 0.25), 0.25),
        (functools.partial(optax.sgd, learning_rate=optax.constant_schedule(0.25)), None),
    ],
)
def test_a_partial_brings_its_own_rate(sgd, logged):
    optimizer = Optimizer(sgd, None, 9)
    assert optimizer.learning_rate == logged
    np.testing.assert_allclose(descend(optimizer, WEIGHTS, 2), WEIGHTS * 0.75**2)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.sgd(0.5), "would be ignored"),
        (functools.partial(optax.sgd, learning_rate=0.5), "would be ignored"),
        ("adam", "@optax.adam"),
        (functools.partial(optax.adam, b1="x"), "Check its arguments"),
        (lambda rate: optax.chain(optax.clip(1), optax.lookahead(optax.sgd(rate), 2, 0.5)), "lookahead.* outermost"),
        (optax.inject_hyperparams(optax.rprop), "reads its learning rate only at the start"),
        (optax.rprop, "reads its learning rate only at the start"),
    ],
)
def test_bad_optimizers(optimizer, message):
    with pytest.raises(UsageError, match=message):
        Optimizer(optimizer, linear_decay(1, 9), 9).init(WEIGHTS)
