"""Users' models train, resume and load as they are."""

import equinox
import jax
import numpy as np
import pytest
from flax import linen, nnx

import traxel
from tests.support.runs import assert_same_run, blobs, record_of, small_loop


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3)(linen.Dropout(0.1, deterministic=not train)(linen.BatchNorm(not train)(x)))


def in_nnx():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.Linear(4, 3, rngs=rngs))


def in_equinox():
    norm, linear = equinox.nn.BatchNorm(4, "batch", mode="batch"), equinox.nn.Linear(4, 3, key=jax.random.key(0))
    return equinox.nn.Sequential([norm, equinox.nn.Dropout(0.1), linear])


def init(key, inputs):
    return {"kernel": 0.1 * jax.random.normal(key, (inputs.shape[1], 3))}


def apply(weights, inputs, rng, train):
    return (inputs + 0.1 * train * jax.random.normal(rng, inputs.shape)) @ weights["kernel"]


@pytest.mark.parametrize("model", [InLinen, in_nnx, in_equinox, (init, apply)], ids=["linen", "nnx", "equinox", "pair"])
def test_a_model_trains_resumes_and_loads_without_its_source(tmp_path, model):
    options = {"model": model, "task": {"learning_rate": 0.05}}
    with small_loop(tmp_path / "broken", **options) as loop:
        loop.run(15)
        loop.reset(tmp_path / "whole")
        loop.run(40)
    with small_loop(tmp_path / "broken", **options) as loop:
        loop.run(25)
        inputs, labels = blobs()
        outputs = loop.predict(inputs)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert bool(record_of(tmp_path / "whole")["model_state"]) == callable(model)
    assert np.mean(outputs.argmax(axis=1) == labels) > 0.85
    np.testing.assert_allclose(traxel.load_model(tmp_path / "whole")(inputs), outputs, atol=1e-5)
