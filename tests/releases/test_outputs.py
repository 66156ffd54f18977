"""What the release wrote and returned is still there: checkpoint keys, tags, attributes and the names in results."""

import hashlib
import pickle

import numpy as np
import pytest

from tests.releases.outputs import RUNS, results_of, tags_of
from tests.releases.promises import assert_kept, frozen
from tests.support.runs import record_of, small_dqn, small_loop
from traxel import models


def frozen_pairs(name):
    return [line.split(": ") for line in frozen(name)]


def has_path(value, path):
    if not path:
        return True
    key, *rest = path
    if key == "*":
        entries = list(value.values()) if isinstance(value, dict) else value
        return len(entries) > 0 and all(has_path(entry, rest) for entry in entries)
    return isinstance(value, dict) and key in value and has_path(value[key], rest)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with small_loop(folder / "loop", checkpoint_highest="accuracy") as loop:
        loop.run(10)
    with small_loop(folder / "large", model=models.MLP((512, 256, 3))) as large:
        large.run(1)
    with small_dqn("CartPole-v1", folder / "dqn") as dqn:
        dqn.run(32)
    return folder


@pytest.mark.smoke
def test_checkpoints_have_every_documented_key(runs):
    loop, large, dqn = (record_of(runs / name) for name in ("loop", "large", "dqn"))
    files = {
        "model.pkl": [loop, dqn, record_of(runs / "loop/checkpoints/10"), record_of(runs / "loop/checkpoints/highest")],
        "Loop's model.pkl": [loop],
        "large model.pkl": [large],
        "DQN's model.pkl": [dqn],
        "snapshot": [record_of(runs / "loop/snapshots/10"), record_of(runs / "dqn/snapshots/32")],
        "segment": [pickle.loads(path.read_bytes()) for path in runs.glob("dqn/segments/*")],
    }
    assert_kept(
        {
            f"{kind}: {key}": "is not written"
            for kind, key in frozen_pairs("checkpoint")
            if not has_path(files[kind], ["*", *key.split("/")])
        }
    )


def test_a_checkpoint_has_the_documented_form(runs):
    data = (runs / "loop" / "model.pkl").read_bytes()
    body, _, checksum = data.rpartition(b"\nTRAXEL-SHA256:")
    assert (body[:2], checksum) == (b"\x80\x04", hashlib.sha256(body).digest())
    record = pickle.loads(data)
    assert list(record.items())[:2] == [("format", "traxel"), ("format_version", 1)]
    assert (record["step"], record["epoch"]) == (10, 2)
    shapes = {"dense_0/kernel": (4, 8), "dense_0/bias": (8,), "dense_1/kernel": (8, 3), "dense_1/bias": (3,)}
    assert {name: array.shape for name, array in record["weights"].items()} == shapes
    for section in ("weights", "slots", "source"):
        assert {type(array) for array in record[section].values()} == {np.ndarray}
    assert list(record["history"]["eval"]["metrics/accuracy"]["steps"]) == [5, 10]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_each_trainer_logs_its_tags(tmp_path, name):
    released = [tag for run, tag in frozen_pairs("tags") if run == name]
    assert released
    today = tags_of(name, tmp_path)
    assert_kept({f"{name}: {tag}": "is not logged" for tag in released if tag not in today})


@pytest.mark.slow
def test_results_have_their_documented_attributes_and_names(tmp_path):
    results = results_of(tmp_path)
    assert_kept({f"{kind}: {name}": "is gone" for kind, name in frozen_pairs("results") if name not in results[kind]})
