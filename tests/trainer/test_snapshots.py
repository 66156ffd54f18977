import re
import shutil
import threading

import numpy as np
import pytest

import traxel
from tests.support.runs import assert_identical, blobs, files_of, record_of, small_loop
from traxel import RunError, UsageError
from traxel.trainer.storage.backends import LocalStorage


def steps_in(folder):
    return sorted(int(path.parent.name) for path in folder.glob("*/model.pkl"))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [7, 18]),
        ({"snapshot_every_steps": 4}, [4, 7, 8, 12, 16, 18]),
        ({"snapshot_every_steps": 4, "n_snapshots_to_keep": 2}, [16, 18]),
        ({"n_snapshots_to_keep": 0}, []),
    ],
)
def test_interval_and_retention(tmp_path, settings, steps):
    with small_loop(tmp_path, **settings) as loop:
        loop.run(7)
        loop.run(11)
    assert steps_in(tmp_path / "snapshots") == steps


def test_a_period_in_time_takes_more_and_changes_nothing(tmp_path):
    with small_loop(tmp_path / "timed", snapshot_every_seconds=1e-9) as timed, small_loop() as plain:
        timed.run(12)
        plain.run(12)
        assert_identical(timed.state, plain.state)
    assert {1, 12} <= set(steps_in(tmp_path / "timed" / "snapshots"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its weights are kept at steps 4, 8, 12 (a checkpoint too) and 15. It was evaluated at 5, 10 and 15."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    with small_loop(folder, snapshot_every_steps=4, n_checkpoints_to_keep=2) as loop:
        loop.run(15)
    return folder


def test_a_snapshot_holds_only_what_inference_needs(run):
    snapshot, checkpoint = (record_of(run / kind / "12") for kind in ("snapshots", "checkpoints"))
    assert not {"slots", "extras", "source"} & snapshot.keys()
    assert_identical(snapshot["weights"], checkpoint["weights"])
    assert snapshot["history"]["eval"]["metrics/loss"]["steps"].tolist() == [10]


def test_each_kind_of_path_loads_and_nothing_is_written(run):
    before = files_of(run)
    paths = {
        "": 15,
        "model.pkl": 15,
        "snapshots": 15,
        "snapshots/8": 8,
        "snapshots/4/model.pkl": 4,
        "checkpoints/12": 12,
    }
    assert {path: traxel.load_model(run / path).training_step for path in paths} == paths
    assert_identical(traxel.load_model(run, step=8).weights, record_of(run / "snapshots" / "8")["weights"])
    with pytest.raises(UsageError, match=r"step 9\. Choose among these: 4, 8, 12, 15"):
        traxel.load_model(run, step=9)
    with pytest.raises(UsageError, match="Did you mean 'best'"):
        traxel.load_model(run, step="bets")
    with pytest.raises(UsageError, match="so it has no best"):
        traxel.load_model(run / "snapshots" / "8", step="best")
    with pytest.raises(UsageError, match=re.escape(f"such as {run}")):
        traxel.load_model(run.parent)
    assert files_of(run) == before


def test_a_snapshot_stands_in_for_lost_checkpoints(run, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints")
    (copy / "model.pkl").unlink()
    (copy / "snapshots" / "15" / "model.pkl").write_bytes(b"cut")
    assert traxel.load_model(copy).training_step == 12
    assert "15/model.pkl is damaged" in caplog.text
    with pytest.raises(UsageError, match="snapshots of an earlier run"):
        small_loop(copy)


def test_the_best_step(tmp_path, caplog):
    inputs, labels = blobs()
    misleading = {"labeled_data": (inputs, (labels + 1) % 3), "learning_rate": 0.05}  # So evaluation only gets worse.
    with small_loop(tmp_path / "a", task=misleading, n_checkpoints_to_keep=2, save_every_n=1) as loop:
        loop.run(20)
        losses = [loss for _, loss in loop.history.get("eval", "metrics/loss")]
    assert losses == sorted(losses)
    shutil.rmtree(tmp_path / "a" / "checkpoints" / "best")  # The first release kept none.
    assert traxel.load_model(tmp_path / "a", step="best").training_step == 15
    assert "The weights of step 5" in caplog.text
    with small_loop(tmp_path / "b", task=misleading, n_checkpoints_to_keep=1, checkpoint_lowest="loss") as loop:
        loop.run(20)
    assert [traxel.load_model(tmp_path / "b", step=step).training_step for step in ("best", "lowest", 5)] == [5] * 3
    with pytest.raises(UsageError, match="without checkpoint_highest"):
        traxel.load_model(tmp_path / "b", step="highest")


def test_a_snapshot_starts_a_run_but_resumes_none(run, tmp_path):
    with small_loop(tmp_path / "new", init_checkpoint=run / "snapshots" / "4") as loop:
        loop.save()
    assert_identical(*(record_of(path)["weights"] for path in (tmp_path / "new", run / "snapshots" / "4")))
    for settings in [{"output_dir": run / "snapshots" / "4"}, {"resume_from": run / "snapshots" / "4"}]:
        with pytest.raises(UsageError, match=r"is a snapshot.*init_checkpoint"):
            small_loop(**settings)


def test_a_folder_of_their_own_belongs_to_one_run(tmp_path):
    shelf = tmp_path / "shelf"
    for _ in range(2):
        with small_loop(tmp_path / "run", snapshot_dir=shelf, n_checkpoints_to_keep=1) as loop:
            loop.run(3)
    assert (steps_in(shelf), (tmp_path / "run" / "snapshots").exists()) == ([3, 6], False)
    assert traxel.load_model(tmp_path / "run", step=3).training_step == 3
    before = files_of(shelf)
    with pytest.raises(UsageError, match="snapshots of an earlier run"):
        small_loop(tmp_path / "other", snapshot_dir=shelf)
    assert files_of(shelf) == before
    for place in (tmp_path / "run", tmp_path / "run" / "checkpoints", tmp_path / "other" / "checkpoints"):
        with pytest.raises(UsageError, match="a place for checkpoints"):
            small_loop(tmp_path / "other", snapshot_dir=place)
    with pytest.raises(UsageError, match="would be ignored"):
        small_loop(snapshot_every_steps=5, n_snapshots_to_keep=0)


def test_snapshots_without_checkpoints(tmp_path):
    with small_loop(tmp_path, should_save_checkpoints=False, snapshot_every_steps=2) as loop:
        loop.run(3)
    assert (steps_in(tmp_path / "snapshots"), (tmp_path / "model.pkl").exists()) == ([2, 3], False)
    assert traxel.load_model(tmp_path).training_step == 3


def test_the_same_command_makes_up_for_a_snapshot_that_was_not_written(tmp_path, monkeypatch):
    write = LocalStorage.write

    def fail_for_snapshots(storage, name, *parts):
        if storage.root.name == "snapshots":
            raise OSError(28, "No space left on device")
        write(storage, name, *parts)

    with monkeypatch.context() as patch, small_loop(tmp_path) as loop:
        patch.setattr(LocalStorage, "write", fail_for_snapshots)
        with pytest.raises(RunError, match=r"snapshot of step 6.*No space"):
            loop.run(6)
    with small_loop(tmp_path) as loop:
        loop.run_until(6)
    assert_identical(*(record_of(path)["weights"] for path in (tmp_path, tmp_path / "snapshots" / "6")))


def test_loading_and_inspecting_are_safe_while_the_run_trains(tmp_path):
    with small_loop(tmp_path, snapshot_every_steps=1, n_snapshots_to_keep=2, n_checkpoints_to_keep=1) as loop:
        loop.run(1)
        training = threading.Thread(target=loop.run, args=(150,))
        training.start()
        steps = []
        while training.is_alive() or not steps:
            model = traxel.load_model(tmp_path)
            assert all(np.isfinite(weight).all() for weight in model.weights.values())
            assert [file for file in traxel.inspect_run(tmp_path)["files"] if not file["is_whole"]] == []
            steps.append(model.training_step)
        training.join()
    assert steps == sorted(steps)
    assert loop.step == 151


def test_a_moved_run_keeps_its_snapshots_and_a_copy_may_not_share_them(tmp_path):
    places = {"inside": lambda run: run / "mine", "outside": lambda run: tmp_path / "shelf"}
    for name, place in places.items():
        with small_loop(tmp_path / name, snapshot_dir=place(tmp_path / name), n_checkpoints_to_keep=1) as loop:
            loop.run(1)
        moved = (tmp_path / name).rename(tmp_path / f"{name} moved")
        with small_loop(moved, snapshot_dir=place(moved), n_checkpoints_to_keep=1) as loop:
            loop.run(1)
        assert traxel.load_model(moved, step=1).training_step == 1
    with pytest.raises(UsageError, match="snapshots of an earlier run"):
        small_loop(shutil.copytree(moved, tmp_path / "copy"), snapshot_dir=tmp_path / "shelf")


def test_the_latest_may_be_a_snapshot(run, tmp_path):
    with small_loop(
        shutil.copytree(run, tmp_path / "copy"), should_save_checkpoints=False, snapshot_every_steps=9
    ) as loop:
        loop.run(5)
    assert traxel.load_model(tmp_path / "copy").training_step == 20
