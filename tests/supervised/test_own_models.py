"""Users' models train, resume and load as they are."""

import equinox
import jax
import numpy as np
import pytest
from flax import linen, nnx

import traxel
from tests.support.runs import assert_same_run, blobs, record_of, small_loop
from traxel import UsageError, supervised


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


class WithPositions(linen.Module):
    """With `loops`, it cannot be traced without knowing the length."""

    loops: bool

    @linen.compact
    def __call__(self, tokens):
        x = (
            linen.Embed(5, 5)(tokens)
            + self.param("positions", linen.initializers.normal(1), (8, 5))[None, : tokens.shape[1]]
        )
        return sum(x[:, at] for at in range(x.shape[1])) if self.loops else x.sum(axis=1)


@pytest.mark.parametrize(("loops", "lengths"), [(False, range(1, 9)), (True, [2, 4, 8])])
def test_a_model_loads_at_every_length_that_it_trained_on(tmp_path, loops, lengths):
    short = supervised.Pipeline([(np.arange(n), n) for n in range(1, 5)], bucket_boundaries=(2, 4))
    tasks = [supervised.TrainTask(short), supervised.TrainTask((np.ones((3, 8), int), np.zeros(3, int)))]
    with supervised.Loop(
        WithPositions(loops), tasks, supervised.EvalTask(short, [supervised.cross_entropy]), tmp_path
    ) as loop:
        loop.save()
        model, loss = traxel.load_model(tmp_path), loop.evaluate()
        for tokens in (np.full((2, length), 3) for length in lengths):
            np.testing.assert_allclose(model(tokens), loop.predict(tokens), atol=1e-5)
    assert [*model.evaluate(short, [supervised.cross_entropy]).values()] == pytest.approx([*loss.values()])
    with pytest.raises(UsageError, match=r"takes only shape \(4,\) or \(2,\) or" if loops else r"\(up to 8,\)"):
        model(np.ones((1, 9), int))
