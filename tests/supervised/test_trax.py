import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import traxel
from tests.support.networks import tiny_lm
from tests.support.runs import files_of, small_loop
from traxel import UsageError, supervised
from traxel.models import MLP

RUNS = Path(__file__).parent / "trax_runs"
MODELS = {"loop_mlp": MLP((8, 3)), "trainer_mlp": MLP((8, 3)), "loop_transformer_lm": tiny_lm(11)}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUNS / "loop_mlp", tmp_path / "trax")


@pytest.mark.smoke
@pytest.mark.parametrize("name", MODELS)
def test_outputs_are_traxs_own(name):
    before, io = files_of(RUNS / name), np.load(RUNS / name / "io.npz")
    model = traxel.load_trax_checkpoint(RUNS / name, MODELS[name])
    np.testing.assert_allclose(model(io["inputs"]), io["outputs"], atol=1e-4, rtol=0)
    assert (model.training_step, files_of(RUNS / name)) == (30, before)


def test_a_run_starts_from_a_kept_file():
    path, io = RUNS / "trainer_mlp" / "model_20.pkl.gz", np.load(RUNS / "trainer_mlp" / "io.npz")
    kept = traxel.load_trax_checkpoint(path, MLP((8, 3)))
    with supervised.Loop(MLP((8, 3)), supervised.TrainTask((io["inputs"], [0] * 16)), init_checkpoint=path) as loop:
        np.testing.assert_allclose(loop.predict(io["inputs"]), kept(io["inputs"]), atol=1e-6)
    assert (kept.training_step, loop.step) == (20, 0)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"version_timestamp": "Oct-28-2020"}, "has the layout Oct-28-2020"),
        ({"flat_weights": []}, "has the layout Layer.save_to_file"),
        (((), 0), "1.1.2 or old RL"),
        ({"version_timestamp": "Jun-18-2020", "flat_weights": [np.ones((3, 3, 1, 8))]}, "no MLP or TransformerLM"),
        ({"step": Trap()}, r"refers to \w+.mkdir. Nothing in it was run"),
        ({"step": np.array([None])}, "array of type object"),
    ],
)
def test_other_files_are_refused_by_name(run, stored, message, monkeypatch):
    monkeypatch.chdir(run)
    (run / "model.pkl.gz").write_bytes(gzip.compress(pickle.dumps(stored)))
    with pytest.raises(UsageError, match=message):
        traxel.load_trax_checkpoint(run, MLP((8, 3)))
    assert not Path("sprung").exists()


def test_a_wrong_model_and_a_short_side_file_are_refused(run):
    with pytest.raises(UsageError, match=r"dense_0/kernel: float32\[6, 8\] in the checkpoint, float32\[6, 9\] now"):
        traxel.load_trax_checkpoint(run, MLP((9, 3)))
    side = run / "model.weights.npy.gz"
    side.write_bytes(gzip.compress(gzip.decompress(side.read_bytes())[:-1]))
    with pytest.raises(UsageError, match=r"weights.npy.gz is damaged at array 3"):
        traxel.load_trax_checkpoint(run, MLP((8, 3)))


def test_a_trax_folder_is_left_alone(run):
    before = files_of(run)
    with pytest.raises(UsageError, match="Give it as init_checkpoint"):
        small_loop(run)
    with pytest.raises(UsageError, match="load_trax_checkpoint"):
        traxel.load_model(run)
    assert files_of(run) == before
