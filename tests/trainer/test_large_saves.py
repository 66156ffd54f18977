"""Saving a large learner copies nothing, and is due less often."""

import hashlib
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.runs import assert_identical, assert_same_run, record_of, small_loop
from traxel.trainer import TrainingStepCallback, checkpoint_handler
from traxel.trainer.checkpoints.format.encoding import decode, encode
from traxel.trainer.named_arrays import named_views
from traxel.trainer.settings import SaveSettings
from traxel.trainer.storage.local import LocalStorage


@given(arrays.arrays(st.sampled_from(["?", "u1", "i8", "f2", "f4", "c8"]), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_comes_back_in_any_layout(array):
    weights = {"plain": array, "transposed": array.T, "strided": np.stack([array, array], axis=-1)[..., 0]}
    data = b"".join(encode({"weights": weights}))
    assert max(opcode.proto for opcode, _, _ in pickletools.genops(data)) == 4
    for read in (decode(data, "file"), pickle.loads(data)):
        assert {name: (x.shape, x.dtype, x.tobytes()) for name, x in read["weights"].items()} == {
            name: (x.shape, x.dtype, x.tobytes()) for name, x in weights.items()
        }


def test_a_large_array_goes_to_the_file_from_its_own_memory(tmp_path):
    array = np.arange(5_000_000, dtype="f")
    parts = encode({"weights": {"w": array}})
    assert sum(np.shares_memory(np.frombuffer(part, "u1"), array) for part in parts) == 1
    LocalStorage(tmp_path).write("model.pkl", *parts)
    data = (tmp_path / "model.pkl").read_bytes()
    assert hashlib.sha256(data.rpartition(b"\nTRAXEL-SHA256:")[0]).digest() == data[-32:]
    assert_identical(pickle.loads(data)["weights"]["w"], array)


@pytest.mark.smoke
def test_an_update_leaves_a_view_as_it_was():
    add = jax.jit(lambda x: x + 1, donate_argnums=0)
    weights = add(jnp.zeros(2**16))
    view = named_views({"w": weights})["w"]
    assert view.ctypes.data == weights.unsafe_buffer_pointer()
    assert (add(add(weights)).max(), view.max()) == (3, 1)


def test_a_large_learner_waits_for_each_save_and_saves_the_same(tmp_path, monkeypatch):
    saved = []

    class Watcher(TrainingStepCallback):
        def on_step_begin(self, step):
            saved.append(record_of(self.loop.output_dir)["step"])

    def run(name):
        with small_loop(tmp_path / name, callbacks=[Watcher], save_every_steps=1, eval_frequency=2) as loop:
            loop.run(6)

    run("copied")
    monkeypatch.setattr(checkpoint_handler, "LARGE_LEARNER_BYTES", 0)
    run("lent")
    assert saved[6:] == [0, 1, 2, 3, 4, 5]
    assert_same_run(tmp_path / "copied", tmp_path / "lent")


def test_the_default_period_grows_with_the_learner_and_a_given_one_does_not():
    assert [SaveSettings().sized(n).save_every_seconds for n in (10**4, 10**9, 10**11)] == [10, 500, 900]
    assert [SaveSettings(save_every_seconds=x).sized(10**9).save_every_seconds for x in (10, None)] == [10, None]
