"""Damage, and folders that change under a run: recovery never deletes or overwrites what is whole."""

import errno
import os
import shutil

import numpy as np
import pytest

import traxel
from tests.support.runs import assert_identical, assert_same_run, files_of, record_of, replay_of, small_dqn, small_loop
from tests.trainer.test_checkpoints import WIDE, kept, signed
from traxel import RunError, UsageError
from traxel.trainer.storage.backends import storage_at


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def shared_dqn():
    with small_dqn(save_every_n=1, checkpoints_at=(16, 48), n_checkpoints_to_keep=2, replay_capacity=200) as trainer:
        yield trainer


@pytest.fixture
def dqn(shared_dqn, tmp_path):
    """It has trained for 96 steps, in `run`."""
    shared_dqn.reset(tmp_path / "run")
    shared_dqn.run(96)
    yield shared_dqn
    shared_dqn.reset(None)


def test_a_damaged_segment_costs_its_rows_and_no_checkpoint(dqn, tmp_path, caplog):
    run = tmp_path / "run"
    segments, permanent = record_of(run)["logs"]["replay"], files_of(run / "checkpoints" / "48")
    flip_a_bit(run / segments[1]["name"])
    dqn.reset(run)
    n_lost, n_saved = segments[1]["end"] - segments[1]["start"], segments[-1]["end"]
    assert dqn.step == 96
    assert f"inexact: {n_lost} of the {n_saved} rows of the replay are lost" in caplog.text
    assert f"{segments[1]['name']} is damaged" in caplog.text
    dqn.run(16)
    assert (kept(run), files_of(run / "checkpoints" / "48")) == (["112", "16", "48", "96"], permanent)
    assert record_of(run)["losses"] == [{"step": 96, "log": "replay", "n_rows": n_lost}]


def test_segments_that_are_deleted_under_a_run_are_written_again(dqn, tmp_path):
    before = files_of(tmp_path / "run" / "segments")
    shutil.rmtree(tmp_path / "run" / "segments")
    dqn.run(16)
    assert before.items() < files_of(tmp_path / "run" / "segments").items()
    dqn.reset(tmp_path / "whole")
    dqn.run(112)
    assert_identical(replay_of(tmp_path / "run"), replay_of(tmp_path / "whole"))


def test_a_run_whose_folder_is_moved_stops_and_goes_on_there(dqn, tmp_path):
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(RunError, match="run was moved or deleted while the run was training"):
        dqn.run(16)
    assert not (tmp_path / "run").exists()
    dqn.reset(moved)
    dqn.run_until(128)
    dqn.reset(tmp_path / "whole")
    dqn.run(128)
    assert_same_run(moved, tmp_path / "whole")


def test_whole_weights_ahead_of_a_fallback_are_set_aside(tmp_path):
    settings = {"model": WIDE, "save_every_n": 1, "checkpoints_at": [10]}
    with small_loop(tmp_path, **settings) as loop:
        loop.run(15)
    weights = {step: record_of(tmp_path / "checkpoints" / str(step))["weights"] for step in (10, 15)}
    for step in weights:
        flip_a_bit(next(tmp_path.glob(f"checkpoints/{step}/slots-*")))
    with small_loop(tmp_path, **settings | {"random_seed": 1}) as loop:
        assert loop.step == 5
        loop.run(10)
    aside = [traxel.load_model(folder) for folder in sorted(tmp_path.glob("set_aside/*"))]
    assert [model.training_step for model in aside] == [10, 15, 15]  # The last step had a snapshot too.
    for model in aside:
        assert_identical(model.weights, weights[model.training_step])
    assert np.any(record_of(tmp_path)["weights"]["dense_0/bias"] != weights[15]["dense_0/bias"])


def test_without_locks_a_lease_keeps_a_second_trainer_out(tmp_path, monkeypatch):
    def unsupported(descriptor, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", unsupported)
    first, second = storage_at(tmp_path), storage_at(tmp_path)
    monkeypatch.setattr("traxel.trainer.storage.lease.LEASE_SECONDS", 1.5)
    release = first.lock()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(f"{type(first).__module__}._held_here", {})  # As in another process.
        with pytest.raises(UsageError, match="Another process is training"):
            second.lock()
    first.write("file", b"")
    release()
    second.lock()()
    assert list(files_of(tmp_path)) == ["file"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"side_files": {"slots": {"name": "../../outside.pkl", "sha256": ""}}}, "may not be '../../outside.pkl'"),
        ({"logs": {"replay": [{"name": "/etc/x.pkl", "sha256": "", "start": 0, "end": 1}]}}, "may not be '/etc/x.pkl'"),
        ({"best_checkpoints": {"../..": {"metric": "", "value": 1.0, "step": 1}}}, "may not be '../..'"),
        ({"history": None}, "it lacks history"),
        ({"slots": None}, "it lacks slots"),
        ({"step": "3"}, "step may not be a str"),
        ({"dtypes": {"weights/none": "bfloat16"}}, "is not a Traxel checkpoint"),
    ],
)
def test_a_malformed_record_is_refused(shared_dqn, tmp_path, change, message):
    shared_dqn.reset(tmp_path)
    shared_dqn.run(16)
    shared_dqn.reset(None)
    record = {name: value for name, value in (record_of(tmp_path) | change).items() if change.get(name, 1) is not None}
    (tmp_path / "model.pkl").write_bytes(signed(record))
    before = files_of(tmp_path)
    for use in (shared_dqn.reset, traxel.load_policy):
        with pytest.raises(UsageError, match=message):
            use(tmp_path)
    assert files_of(tmp_path) == before


def test_a_link_in_a_received_folder_is_not_written_through(dqn, tmp_path):
    (tmp_path / "mine").write_text("precious")
    (tmp_path / "run" / ".model.pkl.partial").symlink_to(tmp_path / "mine")
    dqn.run(16)
    assert ((tmp_path / "mine").read_bytes(), record_of(tmp_path / "run")["step"]) == (b"precious", 112)


def test_a_save_writes_only_the_new_points_of_long_curves(tmp_path, caplog):
    with small_loop(tmp_path) as loop:
        for first in (0, 20_000):
            for step in range(first, first + 20_000):
                loop.history.append("mine", "ramp", step, step / 2)
            loop.run(5)
        before = files_of(tmp_path / "segments")
        loop.run(5)
        assert (tmp_path / "model.pkl").stat().st_size < 20_000
        assert files_of(tmp_path / "segments") == before
        loop.reset(tmp_path)
        assert loop.history.get("mine", "ramp") == [(step, step / 2) for step in range(40_000)]

        flip_a_bit(tmp_path / "segments" / min(before))
        for _ in range(2):
            loop.reset(tmp_path)
            assert loop.history.get("mine", "ramp") == [(step, step / 2) for step in range(19_999, 40_000)]
            loop.run(5)
    assert caplog.text.count("points of the curves are lost") == 1
