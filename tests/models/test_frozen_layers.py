"""A frozen layer keeps its state, and computes in training what it computes in evaluation."""

import equinox
import jax
import numpy as np
import pytest
from flax import linen, nnx

from tests.support.runs import blobs, small_loop
from traxel.models.adapters import as_model
from traxel.trainer.named_arrays import to_named

pytestmark = pytest.mark.smoke
KEY = jax.random.key(0)
INPUTS = blobs(8)[0] + 5


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.BatchNorm(not train, name="first")(x), linen.BatchNorm(name="second")(x, not train)


class InNNX(nnx.Module):
    def __init__(self, **options):
        self.first, self.second = nnx.BatchNorm(4, rngs=nnx.Rngs(0), **options), nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x, train):
        return self.first(x), self.second(x, not train)


class InEquinox(equinox.Module):
    first: equinox.nn.BatchNorm
    second: equinox.nn.BatchNorm

    def __init__(self, **options):
        self.first, self.second = (equinox.nn.BatchNorm(4, "batch", mode="batch", **each) for each in (options, {}))

    def __call__(self, x, state, inference):
        first, state = self.first(x, state)
        second, state = self.second(x, state, inference=inference)
        return (first, second), state


def still_layers(model):
    """Returns those whose state stays in training, and those that give their outputs of evaluation there."""
    weights, state = model.init(KEY, INPUTS)
    apply = jax.jit(model.apply, static_argnums=4)
    (trained, moved), (evaluated, _) = (apply(weights, state, INPUTS, KEY, train) for train in (True, False))
    before, after = to_named(state), to_named(moved)
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    layers = ("first", "second")
    return (
        [layer for layer in layers if not any(layer in name for name in changed)],
        [layer for layer, *outputs in zip(layers, trained, evaluated, strict=True) if np.allclose(*outputs)],
    )


@pytest.mark.parametrize(("pattern", "layer"), [("first", "first"), ("sec*", "second")])
@pytest.mark.parametrize("network", [InLinen, InNNX, InEquinox])
def test_only_the_named_layer_is_frozen(network, pattern, layer):
    assert still_layers(as_model(network(), [pattern])) == ([layer], [layer])


@pytest.mark.parametrize("make", [lambda: InNNX(use_running_average=True), lambda: InEquinox(inference=True)])
def test_a_layer_that_is_given_in_evaluation_mode_stays_so(make):
    assert still_layers(as_model(make())) == (["first"], ["first"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("was_called", [False, True])
def test_what_an_nnx_module_sows_is_no_state(was_called):
    class Sowing(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

        def __call__(self, x):
            self.sow(nnx.Intermediate, "inputs", x)
            return self.dense(x)

    module = Sowing()
    if was_called:
        module(INPUTS)
    with small_loop(model=module, task={"learning_rate": 0.1}, eval_frequency=30) as loop:
        loop.run(30)
        assert loop.history.latest("eval", "metrics/accuracy")[1] > 0.85
        assert not to_named(loop.model_state)
