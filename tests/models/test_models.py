import jax
import numpy as np
import pytest
from flax import linen, nnx

from traxel import UsageError
from traxel.models import MLP
from traxel.models.adapters import as_model, instantiate

pytestmark = pytest.mark.smoke
KEY = jax.random.key(0)
INPUTS = np.arange(12, dtype=np.float32).reshape(4, 3)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, deterministic):
        self.sow("losses", "size", x.sum())
        x = linen.BatchNorm(use_running_average=deterministic, momentum=0.5)(x)
        return linen.Dropout(0.5, deterministic=deterministic)(linen.Dense(16)(x))


def sequential():
    return linen.Sequential([linen.BatchNorm(momentum=0.5), MLP((16,), "tanh", True, dropout=0.5)])


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.dense, self.dropout = nnx.Linear(3, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.dense(self.norm(x)))


def test_mlp_joins_its_inputs_and_leaves_the_last_layer_linear():
    inputs = {"b": INPUTS[:, 1:, None], "a": INPUTS[:, :1]}
    model = as_model(MLP((5, 2)))
    weights, state = model.init(KEY, inputs)
    weights = jax.tree.map(lambda w: np.asarray(w) - 0.1, weights)
    first, second = weights["dense_0"], weights["dense_1"]
    expected = np.maximum(INPUTS @ first["kernel"] + first["bias"], 0) @ second["kernel"] + second["bias"]
    np.testing.assert_allclose(model.apply(weights, state, inputs, KEY, False)[0], expected, atol=1e-5)


@pytest.mark.parametrize("network", [LinenNet, NnxNet, sequential])
def test_dropout_and_batch_norm_follow_the_mode(network):
    model = as_model(instantiate("model", network))
    weights, state = model.init(KEY, INPUTS)
    apply = jax.jit(model.apply, static_argnums=4)
    (first, trained_state), (second, _) = (apply(weights, state, INPUTS, jax.random.key(k), True) for k in (1, 2))
    assert not np.array_equal(first == 0, second == 0)
    assert jax.tree.structure(trained_state) == jax.tree.structure(state)
    np.testing.assert_allclose(jax.tree.leaves(trained_state)[0], INPUTS.mean(axis=0) / 2)

    (first, same_state), (second, _) = (apply(weights, state, INPUTS, jax.random.key(k), False) for k in (1, 2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(jax.tree.leaves(same_state)[0], np.zeros(3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MLP((4, 0)), "layer_widths must be a whole number"),
        (lambda: MLP(activation_fn="rleu"), "Did you mean 'relu'"),
        (lambda: instantiate("model", "MLP"), "@MLP"),
        (lambda: instantiate("model", linen.Dense), "cannot be built without arguments"),
    ],
)
def test_bad_models(build, message):
    with pytest.raises(UsageError, match=message):
        build()
