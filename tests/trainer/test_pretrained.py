"""A new run starts from weights that Traxel did not write."""

import gzip
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from safetensors.numpy import save_file
from upath import UPath

import traxel
from tests.support.runs import REPOSITORY, assert_identical, record_of, small_loop, small_ppo
from traxel import UsageError, supervised
from traxel.models import MLP
from traxel.models.names import is_chosen
from traxel.trainer import read_arrays

TRAX_RUNS = REPOSITORY / "tests/supervised/trax_runs"
IN_TORCH = {
    "0.weight": np.arange(32).reshape(8, 4).astype(jnp.bfloat16),
    "0.bias": np.arange(8, dtype=np.float16),
    "1.weight": np.ones((5, 8), np.float32),
}


def from_torch(arrays):
    return {
        "dense_0": {"kernel": arrays["0.weight"].T, "bias": arrays["0.bias"]},
        "dense_1/kernel": arrays["1.weight"].T,
    }


@pytest.fixture
def file(tmp_path):
    save_file(IN_TORCH, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_new_head_trains_on_mapped_and_frozen_weights_and_resumes_without_the_file(tmp_path, file):
    options = {"model": MLP((8, 3)), "task": {"frozen_weights": "!dense_1"}}
    options |= {"init_checkpoint": file, "init_mapping": from_torch, "init_prefixes": "!dense_1"}
    with small_loop(tmp_path / "run", **options) as loop:
        head = np.array(loop.weights["dense_1"]["kernel"])
        loop.run(2)
    file.unlink()
    with small_loop(tmp_path / "run", **options) as loop:
        loop.run(2)
    weights = record_of(tmp_path / "run")["weights"]
    assert_identical(weights["dense_0/kernel"], np.arange(32, dtype="f").reshape(8, 4).T)
    assert_identical(weights["dense_0/bias"], np.arange(8, dtype="f"))
    assert (loop.step, loop.changes, (weights["dense_1/kernel"] != head).any()) == (4, [], True)


def test_a_folder_its_shards_and_a_url_give_what_the_file_does(tmp_path, file):
    (shards := tmp_path / "shards").mkdir()
    for name, array in IN_TORCH.items():
        save_file({name: array}, shards / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in IN_TORCH}}
    (shards / "model.safetensors.index.json").write_text(json.dumps(index))
    UPath(url := f"memory://{tmp_path.name}/model.safetensors").write_bytes(file.read_bytes())
    for path in (file, tmp_path, shards, url):
        assert_identical(read_arrays(path), IN_TORCH)


def test_a_policy_starts_from_its_own_export(tmp_path):
    with small_ppo(normalize_observations=True) as first:
        first.train_epoch()
        first.policy.export(tmp_path / "policy.safetensors")
        with small_ppo(normalize_observations=True, init_checkpoint=tmp_path / "policy.safetensors") as second:
            assert_identical(*([each.policy.weights, each.policy.model_state] for each in (first, second)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"0.bias: float16\[8\] in the checkpoint, absent now(.|\n)*init_mapping"),
        ({"init_mapping": from_torch}, r"dense_1/kernel: float32\[8, 5\] in the checkpoint, float32\[8, 3\] now"),
        ({"init_mapping": from_torch, "init_prefixes": "!dense_1/kernel"}, "dense_1/bias: absent in the checkpoint"),
        ({"init_mapping": from_torch, "init_prefixes": "!dense_2"}, "matches no array"),
        ({"init_mapping": lambda arrays: arrays["w"]}, r"fails on the arrays(.|\n)*0.weight: bfloat16\[8, 4\]"),
        ({"init_mapping": lambda arrays: None}, "must return a dict"),
        ({"init_mapping": from_torch, "init_checkpoint": None}, "no effect without init_checkpoint"),
        ({"init_checkpoint": "pytorch_model.bin"}, "PyTorch's pickle"),
        ({"init_prefixes": "!*"}, "leaves out every array"),
        ({"init_checkpoint": "absent.safetensors"}, "Cannot read absent.safetensors as safetensors"),
        ({"task": {"frozen_weights": "!head"}}, "matches no weight"),
    ],
)
def test_what_does_not_fit_is_refused(file, options, message):
    with pytest.raises(UsageError, match=message):
        small_loop(model=MLP((8, 3)), **{"init_checkpoint": file} | options)


def test_the_last_pattern_that_covers_a_name_decides():
    names = ["head/kernel", "head/bias", "torso/kernel", "torso/bias"]
    chosen = lambda *patterns: [int(is_chosen(patterns, name)) for name in names]  # noqa: E731
    assert (chosen(), chosen("!head"), chosen("!head", "!*/bias")) == ([0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 1, 0])
    assert (chosen("torso", "!*/bias"), chosen("!head", "head/bias")) == ([0, 0, 1, 0], [0, 1, 1, 1])


def test_the_arrays_of_a_trax_model_go_into_a_network_of_ones_own(tmp_path):
    io = np.load(TRAX_RUNS / "loop_mlp/io.npz")
    names = [f"layers_{layer}/{part}" for layer in (0, 2) for part in ("kernel", "bias")]
    supervised.train(
        tmp_path,
        linen.Sequential([linen.Dense(8), linen.relu, linen.Dense(3)]),
        supervised.Inputs((io["inputs"], [0] * len(io["inputs"]))),
        init_checkpoint=TRAX_RUNS / "loop_mlp",
        init_mapping=lambda arrays: {name: arrays[f"weights/{n}"] for n, name in enumerate(names)},
        steps=0,
    )
    np.testing.assert_allclose(traxel.load_model(tmp_path)(io["inputs"]), io["outputs"], atol=1e-5)


KERNEL, BIAS, MEAN = np.ones((3, 3, 1, 2), "f"), np.arange(2, dtype=jnp.bfloat16), np.full(2, 5, "f")
BITS = BIAS.view(np.uint16)
NESTED, NESTED_STATE = [(), [(KERNEL, BITS)], ()], [(), (MEAN,)]


@pytest.mark.parametrize(
    "stored",
    [
        ((NESTED, [], {}), 30, None, NESTED_STATE),
        ((NESTED, [], {}), NESTED_STATE, 30, None),
        {"version_timestamp": "Jan-13-2020", "weights": NESTED, "state": NESTED_STATE},
        {"flat_weights": [KERNEL, BITS], "flat_state": [MEAN]},
        {"version_timestamp": "Oct-28-2020", "flat_weights": 2, "flat_state": [MEAN]},
    ],
    ids=["1.1.2", "old-rl", "1.2", "layer", "sharded"],
)
def test_each_of_traxs_layouts_gives_its_arrays_in_order(tmp_path, stored):
    (tmp_path / "model.pkl.gz").write_bytes(gzip.compress(pickle.dumps(stored)))
    for number, shard in enumerate([[KERNEL], [BITS]]):
        (tmp_path / f"model.pkl.gz.shard{number}").write_bytes(pickle.dumps(shard))
    assert_identical(read_arrays(tmp_path), {"weights/0": KERNEL, "weights/1": BIAS, "state/0": MEAN})
