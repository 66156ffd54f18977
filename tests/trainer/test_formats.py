"""Runs of each format version, as Traxel wrote them. They are never made again: they must go on opening.

Beside each, `expected.json` holds inputs and what the code of that day gave for them, as stored and 16 steps later.
"""

import functools
import json
import logging
import shutil
import sys
from pathlib import Path

import gin
import numpy as np
import pytest

import traxel
from tests.support import events
from tests.support.resumable import small_cloning
from tests.support.runs import (
    assert_identical,
    files_of,
    record_of,
    replay_of,
    small_awr,
    small_dqn,
    small_loop,
    small_ppo,
)
from tests.support.worlds import small_simple
from traxel import models, rl
from traxel.cli.main import main
from traxel.trainer import Change
from traxel.trainer.checkpoints.format.encoding import FORMAT_VERSION, decode, encode

FORMATS = Path(__file__).parent / "formats"
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
OFFLINE = {"dataset": "dataset", "model": models.MLP((8,), out_activation=True), "n_eval_episodes": 0}


def load_value(path):
    return traxel.load_policy(path).value


def load_logits(path):
    policy = traxel.load_policy(path)
    return lambda inputs: policy.apply(policy.weights, np.float32(inputs))["action_parameters"]


def offline_dqn(folder):
    sizes = {"n_interactions_per_epoch": 16, "batch_size": 8}
    return rl.DQN(output_dir=folder, random_seed=0, learning_rate=0.01, **sizes, **OFFLINE)


RUNS = {
    "loop": (small_loop, traxel.load_model),
    "ppo_compiled": (lambda folder: small_ppo("Pendulum-v1", folder, **NORMALIZED), traxel.load_policy),
    "ppo_host": (lambda folder: small_ppo("FrozenLake-v1", folder), traxel.load_policy),
    "dqn": (lambda folder: small_dqn("CartPole-v1", folder, priority_exponent=0.6, dueling=True), load_value),
    "dqn_offline": (offline_dqn, load_value),
    "awr": (lambda folder: small_awr("Pendulum-v1", folder), traxel.load_policy),
    "cloning": (lambda folder: small_cloning(None, folder, **OFFLINE), load_logits),
    "simple": (lambda folder: small_simple("CartPole-v1", folder, n_world_model_updates=3), load_value),
}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    """Gives a copy of a stored folder, and its expected values. The dataset lies in the working directory."""
    originals = FORMATS / str(request.param)
    shutil.copytree(originals / "dataset", tmp_path / "dataset")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def copy(name):
        folder = shutil.copytree(originals / name, tmp_path / name, dirs_exist_ok=True)
        assert {record_of(path.parent)["format_version"] for path in folder.rglob("model.pkl")} <= {request.param}
        return folder, json.loads((folder / "expected.json").read_text())

    yield copy
    gin.clear_config()


def assert_opens_whole(folder, load, inputs, outputs):
    before = files_of(folder)
    for path in (folder, folder / "snapshots" / "32"):
        np.testing.assert_allclose(load(path)(inputs), outputs, atol=1e-6)
    assert {file["is_whole"] for file in traxel.inspect_run(folder)["files"]} == {True}
    assert files_of(folder) == before


def curves_of(record):
    return {
        (mode, tag): list(zip(curve["steps"].tolist(), curve["values"].tolist(), strict=True))
        for mode, tags in record["history"].items()
        for tag, curve in tags.items()
    }


def assert_goes_on_from(old, folder):
    history = traxel.load_history(folder)
    for curve, points in curves_of(old).items():
        assert history.get(*curve)[: len(points)] == points
    assert record_of(folder)["step"] == 48


@pytest.mark.smoke
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_loads_and_goes_on(stored, caplog, name):
    make, load = RUNS[name]
    folder, expected = stored(name)
    old = record_of(folder)
    assert_opens_whole(folder, load, expected["inputs"], expected["outputs"])
    with make(folder) as trainer:
        assert (trainer.step, trainer.changes) == (32, [])
        trainer.run(16)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert_goes_on_from(old, folder)
    np.testing.assert_allclose(load(folder)(expected["inputs"]), expected["outputs_at_step_48"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("repeats_command", [False, True], ids=["by its config.gin", "by the same command"])
def test_a_stored_group_loads_and_goes_on(stored, repeats_command):
    folder, expected = stored("group")
    old = {name: record_of(folder / name) for name in expected["outputs"]}
    for name, outputs in expected["outputs"].items():
        assert_opens_whole(folder / name, load_value, expected["inputs"], outputs)
    command = expected["command"] if repeats_command else ["train-rl"]
    assert main([*command, "--output_dir=group", "--config=train_rl.steps=48"]) == 0
    for name, outputs in expected["outputs_at_step_48"].items():
        assert record_of(folder / name)["changes"] == [Change(32, "train_rl.steps", "32", "48")._asdict()]
        assert_goes_on_from(old[name], folder / name)
        assert [step for step, _ in events.scalars(folder / name / "train")["train/entropy"]] == [16, 32, 48]
        np.testing.assert_allclose(load_value(folder / name)(expected["inputs"]), outputs, atol=1e-5)


def test_a_stored_group_from_python_loads_and_goes_on(stored):
    folder, expected = stored("group_from_python")
    for name, outputs in expected["outputs"].items():
        assert_opens_whole(folder / name, traxel.load_model, expected["inputs"], outputs)
    make = functools.partial(small_loop, n_checkpoints_to_keep=1, should_write_summaries=False)
    traxel.train_group(make, folder, steps=48, n_seeds=2)
    for name, outputs in expected["outputs_at_step_48"].items():
        assert record_of(folder / name)["changes"] == []
        np.testing.assert_allclose(traxel.load_model(folder / name)(expected["inputs"]), outputs, atol=1e-5)


def test_a_stored_dataset_is_read_whole(stored):
    folder, expected = stored("dataset")
    with small_dqn("CartPole-v1", "run", prefill_dataset=folder) as trainer:
        trainer.save()
    rows = replay_of("run")
    is_first = rows["back"] == 0
    assert rows["action"][~is_first].ravel().tolist() == [x for episode in expected["actions"] for x in episode]
    assert_identical(rows["observation"][np.roll(is_first, -1)], np.float32(expected["last_observations"]))


def forget_setting(folder, name):
    record = decode((folder / "model.pkl").read_bytes(), "model.pkl")
    del record["settings"][name]
    (folder / "model.pkl").write_bytes(b"".join(encode(record)))


@pytest.mark.parametrize(
    ("run", "name", "is_at_its_default"),
    [
        ("loop", "n_checkpoints_to_keep", True),
        ("loop", "shard_weights", True),
        ("loop", "n_microbatches", True),
        ("loop", "eval_frequency", False),
        ("loop", "batch_size", False),
        ("ppo_host", "entropy_weight", True),
        ("ppo_host", "n_passes", False),
    ],
)
def test_a_setting_that_a_run_predates_is_no_change_at_its_default(stored, run, name, is_at_its_default):
    folder, _ = stored(run)
    forget_setting(folder, name)
    with RUNS[run][0](folder) as trainer:
        assert [change.name for change in trainer.changes] == ([] if is_at_its_default else [name])
