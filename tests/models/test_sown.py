import operator

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from tests.support import events
from tests.support.layers import assert_summarizes, histograms
from tests.support.runs import assert_same_run, blobs, record_of, small_ppo
from traxel import supervised
from traxel.trainer.named_arrays import to_named

INPUTS, LABELS = blobs(8)  # One batch, whatever its order.
SUM = {"reduce_fn": operator.add, "init_fn": lambda: 0.0}


def loop(folder, model, n_microbatches=1, **settings):
    task = supervised.TrainTask((INPUTS, LABELS), batch_size=8, n_microbatches=n_microbatches)
    return supervised.Loop(model, task, output_dir=folder, random_seed=0, eval_frequency=2, **settings)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        outputs = linen.Dense(3)(x)
        self.sow("intermediates", "outputs", outputs)
        return outputs


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        for factor in (1, 2):
            self.sow("losses", "size", factor * x.sum())
            self.sow("intermediates", "total", x.sum(), **SUM)
        if train:
            self.sow("notes", "batch", {"n": len(x), "text": "no number", "key": self.make_rng("dropout")})
        return linen.remat(Block)(name="block")(x)


def test_what_a_linen_module_sows_is_logged_and_changes_nothing(tmp_path):
    with loop(tmp_path / "plain", InLinen()) as plain:
        plain.run(3)
        weights = to_named(plain.weights)
        plain.run(1)
    with loop(tmp_path / "logged", InLinen(), histograms_every_n=2) as logged:
        logged.run(4)
    folder, total = tmp_path / "logged" / "layers", INPUTS.sum()
    assert {tag: points for tag, points in events.scalars(folder).items() if tag.startswith("sown/")} == {
        "sown/losses/size/0": [(4, pytest.approx(total))],
        "sown/losses/size/1": [(4, pytest.approx(2 * total))],
        "sown/intermediates/total": [(4, pytest.approx(2 * total))],
        "sown/notes/batch/n": [(4, 8)],
    }
    outputs = INPUTS @ weights["block/Dense_0/kernel"] + weights["block/Dense_0/bias"]
    assert_summarizes(histograms(folder)["sown/intermediates/block/outputs"][4], outputs)
    assert record_of(tmp_path / "logged")["model_state"] == {}
    assert_same_run(tmp_path / "logged", tmp_path / "plain", with_history=False)


class InNNX(nnx.Module):
    def __init__(self):
        self.dense, self.n_calls = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.n_calls[...] += 1
        self.sow(nnx.Intermediate, "n_rows", len(x))
        if len(x) > 3:
            self.dense.sow(nnx.Intermediate, "ones", jnp.ones_like(x))
        return self.dense(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_an_nnx_module_sows_in_a_microbatch_is_logged(tmp_path):
    module = InNNX()
    module(INPUTS[:3])  # What this has sown is not logged.
    with loop(tmp_path, module, n_microbatches=2, histograms_every_n=1) as trainer:
        trainer.run(2)
    curves, arrays = events.scalars(tmp_path / "layers"), histograms(tmp_path / "layers")
    assert [tag for tag in [*curves, *arrays] if tag.startswith("sown/")] == ["sown/n_rows", "sown/dense/ones"]
    assert curves["sown/n_rows"] == [(2, 4)]
    assert_summarizes(arrays["sown/dense/ones"][2], np.ones((4, 4)))
    assert record_of(tmp_path)["model_state"] == {"n_calls": 5}


@pytest.mark.slow
def test_each_tower_of_a_policy_logs_what_it_sows_in_an_update(tmp_path):
    with small_ppo("CartPole-v1", tmp_path, model=InLinen(), histograms_every_n=1) as trainer:
        trainer.run(16)
    for tower in ("torso", "value_torso"):
        # It acts on 2 observations at a time, scores 16, and learns from 8.
        assert events.scalars(tmp_path / "layers")[f"sown/{tower}/notes/batch/n"] == [(16, 8)]
        assert histograms(tmp_path / "layers")[f"sown/{tower}/intermediates/block/outputs"][16][2] == 8 * 3
    assert list(record_of(tmp_path)["model_state"]) == ["value_scale"]


class Counting(linen.Module):
    @linen.compact
    def __call__(self, x):
        self.sow("metrics", "n_calls", jnp.float32(1), **SUM)
        return linen.Dense(3)(x) + self.variables["metrics"]["n_calls"]


def test_a_running_sum_that_a_module_sows_and_reads_stays_state(tmp_path):
    with loop(tmp_path, Counting(), histograms_every_n=1) as trainer:
        trainer.run(2)
    assert record_of(tmp_path)["model_state"] == {"metrics/n_calls": 3}  # `init` has called it too.
