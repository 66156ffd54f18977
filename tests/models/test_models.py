import jax
import numpy as np
import pytest
from flax import linen, nnx

from tests.support.networks import tiny_lm
from traxel import UsageError, load_model
from traxel.models import CNN, MLP, RNNLM, Model, WideResnet
from traxel.models.adapters import as_model, instantiate
from traxel.supervised import Inputs, train

pytestmark = pytest.mark.smoke
KEY = jax.random.key(0)
INPUTS = np.arange(12, dtype=np.float32).reshape(4, 3)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, deterministic):
        self.sow("losses", "size", x.sum())
        x = linen.BatchNorm(use_running_average=deterministic, momentum=0.5)(x)
        return linen.Dropout(0.5, deterministic=deterministic)(linen.Dense(16)(x))


class ModeInAField(linen.Module):
    deterministic: bool = False

    @linen.compact
    def __call__(self, x):
        return LinenNet()(x, self.deterministic)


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


@pytest.mark.parametrize("network", [LinenNet, ModeInAField, NnxNet, sequential])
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
        (lambda: instantiate("model", nnx.Linear), "nor from a random key as 'rngs'.*in_features"),
        (lambda: instantiate("model", lambda key: key), "must be a Flax or Equinox module"),
        (
            lambda: as_model(Model(None, lambda w, state, x, *_: (x, {"last": x}))).apply(
                (), {"last": INPUTS[:1]}, INPUTS, KEY, True
            ),
            r"state 'last' is \[1, 3\] before a call in training, and \[4, 3\] after",
        ),
    ],
)
def test_bad_models(build, message):
    with pytest.raises(UsageError, match=message):
        build()


def test_cnn_pools_the_largest_of_each_square():
    image = np.arange(25, dtype=np.float32).reshape(1, 5, 5) - 7
    weights = {
        "conv_0": {"kernel": np.ones((1, 1, 1, 1)), "bias": np.zeros(1)},
        "head": {"dense_0": {"kernel": np.eye(4), "bias": np.zeros(4)}},
    }
    assert CNN((1,), 1, (4,)).apply({"params": weights}, image).tolist() == [[0, 1, 9, 11]]


def test_wide_resnet_has_the_published_size():
    shapes = jax.eval_shape(WideResnet(n_blocks=4, widen_factor=10).init, KEY, np.zeros((1, 32, 32, 3), np.uint8))
    assert round(sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])), -5) == 36_500_000  # WRN-28-10


@pytest.mark.parametrize(
    "model", [tiny_lm(7, n_layers=2), RNNLM(7, 8), RNNLM(7, 8, rnn_cell="gru")], ids=["transformer", "lstm", "gru"]
)
def test_reading_in_pieces_equals_reading_at_once(model):
    tokens = np.random.default_rng(0).integers(7, size=(2, 9))
    variables = jax.jit(model.init)(KEY, tokens)
    extend = jax.jit(lambda piece, memory: model.apply(variables, piece, memory, method="extend"))
    memory, pieces = model.apply(variables, 2, 9, method="start"), []
    for piece in np.split(np.pad(tokens, [(0, 0), (1, 0)])[:, :-1], 3, axis=1):
        logits, memory = extend(piece, memory)
        pieces.append(logits)
    np.testing.assert_allclose(np.concatenate(pieces, axis=1), jax.jit(model.apply)(variables, tokens), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [CNN((2,), dropout=0.1), WideResnet(1), tiny_lm(dropout=0.1), RNNLM(256, 8, 1)],
    ids=lambda model: type(model).__name__,
)
def test_stock_models_learn_in_bfloat16_and_microbatches_and_load(model, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(8, 4, 4), dtype=np.uint8)
    data = (pixels[:, 0], pixels[:, 0]) if hasattr(model, "vocab_size") else (pixels, np.arange(8))
    options = {
        "compute_dtype": "bfloat16",
        "n_microbatches": 2,
        "lr_schedule_fn": 0.01,
        "eval_frequency": 10,
        "random_seed": 0,
    }
    loop = train(tmp_path, model, Inputs(data, data, 8), steps=30, **options)
    losses = [loss for _, loss in loop.history.get("train", "metrics/loss")]
    assert losses[-1] < 0.9 * losses[0]
    assert load_model(tmp_path).evaluate(data)["loss"] == pytest.approx(loop.history.latest("eval", "metrics/loss")[1])
