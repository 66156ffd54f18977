"""A checkpoint rebuilds its network with no help: a stock one from its arguments, any other from an export."""

import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import traxel
from tests.support.networks import OwnBody
from tests.support.runs import blobs, record_of, run_python, small_loop, small_ppo
from traxel import UsageError
from traxel.inference.network_specs import rebuild_module, spec_of
from traxel.models import MLP, Model
from traxel.models.adapters import as_model
from traxel.trainer.checkpoints.format.encoding import encode
from traxel.trainer.named_arrays import from_named, to_named

pytestmark = pytest.mark.smoke
KEY = jax.random.key(0)
INPUTS = blobs(7)[0]


class Pair(NamedTuple):
    first: jax.Array
    second: jax.Array


class NNXNet(nnx.Module):
    def __init__(self):
        self.layer, self.dropout = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.dropout(self.layer(x))


NETWORKS = {
    "stock": lambda: MLP([4, 2], jnp.tanh, out_activation=True),
    "own activation": lambda: MLP([4, 2], jnp.sin),
    "linen": OwnBody,
    "nnx": NNXNet,
    "lone array": lambda: Model(
        lambda key, x: (jax.random.normal(key, (4, 2)), ()), lambda w, state, x, *_: (Pair(x @ w, x), state)
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_rebuilt_network_has_the_same_outputs_and_gradients(name):
    module = NETWORKS[name]()
    spec = spec_of(module, INPUTS[:1])
    assert ("export" in spec) == (name != "stock")
    original, rebuilt = as_model(module), as_model(rebuild_module(spec))
    trees = original.init(KEY, INPUTS[:1])
    copies = [
        from_named(blank, to_named(tree)) for blank, tree in zip(rebuilt.init(KEY, INPUTS[:1]), trees, strict=True)
    ]

    def run(model, weights, state):
        def total(weights):
            outputs = jax.tree.leaves(model.apply(weights, state, INPUTS, KEY, False)[0])
            return outputs[0].sum(), outputs

        gradients, outputs = jax.jit(jax.grad(total, has_aux=True))(weights)
        return [*outputs, *jax.tree.leaves(gradients)]

    for got, expected in zip(run(rebuilt, *copies), run(original, *trees), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_own_networks_load_where_their_source_is_absent(tmp_path):
    with (
        small_ppo("Pendulum-v1", tmp_path / "rl", model=OwnBody, normalize_observations=True) as ppo,
        small_loop(tmp_path / "digits", model=OwnBody(3)) as loop,
    ):
        ppo.run(32)
        loop.run(5)
    code = """
import json, sys, traxel, numpy
x = numpy.array(json.loads(sys.argv[1]))
results = traxel.load_policy("rl")(x[:, :3]), traxel.load_policy("rl")(x[0, :3]), traxel.load_model("digits")(x)
assert not any(name.startswith("tests") for name in sys.modules)
print(json.dumps([result.tolist() for result in results]))"""
    actions, action, logits = json.loads(run_python(code, INPUTS.tolist(), cwd=tmp_path, PYTHONPATH=""))
    expected = traxel.load_policy(tmp_path / "rl", OwnBody)(INPUTS[:, :3])
    np.testing.assert_allclose([*actions, action], [*expected, expected[0]], atol=1e-6)
    variables = {"params": loop.state.weights, **loop.state.learner.model_state}
    np.testing.assert_allclose(logits, OwnBody(3).apply(variables, INPUTS), atol=1e-5)


def test_an_export_that_this_jax_cannot_read_asks_for_the_model(tmp_path):
    with small_loop(tmp_path, model=OwnBody(3)) as loop:
        loop.run(1)
    expected, record = traxel.load_model(tmp_path)(INPUTS), record_of(tmp_path)
    export = record["blueprint"]["network"]["export"]
    assert b"StableHLO_v1" in export
    record["blueprint"]["network"] = {"export": export.replace(b"ML\xefR", b"ML\xefX"), "jax_version": "99.0"}
    (tmp_path / "model.pkl").write_bytes(b"".join(encode(record)))
    with pytest.raises(UsageError, match=r"cannot run its export from JAX 99\.0.*`model=`"):
        traxel.load_model(tmp_path)
    np.testing.assert_allclose(traxel.load_model(tmp_path, OwnBody(3))(INPUTS), expected, atol=1e-6)
    with pytest.raises(UsageError, match=r"first/kernel: float32\[4, 3\] in the checkpoint, float32\[4, 5\] now"):
        traxel.load_model(tmp_path, OwnBody(5))


def test_a_network_that_cannot_be_exported_still_trains(tmp_path, messages):
    def apply(weights, state, x, *_):
        return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x) @ weights, state

    model = Model(lambda key, x: (jnp.ones((4, 3)), ()), apply)
    with small_loop(tmp_path, model=model) as loop:
        loop.run(2)
    assert "loading it will need `model=`" in messages.text
    with pytest.raises(UsageError, match="could not export it"):
        traxel.load_model(tmp_path)
    np.testing.assert_allclose(traxel.load_model(tmp_path, model)(INPUTS), np.tanh(INPUTS) @ loop.state.weights, 1e-5)


def test_an_export_may_call_only_the_kernels_of_jax():
    def call_out(named, leaves):
        return jax.ffi.ffi_call("not_a_kernel_of_jax", leaves[0])(leaves[0])

    allowed = [jax.export.DisabledSafetyCheck.custom_call("not_a_kernel_of_jax")]
    exported = jax.export.export(jax.jit(call_out), disabled_checks=allowed)(({}, {}), [INPUTS[:1]])
    with pytest.raises(UsageError, match=r"cannot run its export.*custom call"):
        rebuild_module({"export": bytes(exported.serialize()), "jax_version": jax.__version__})
