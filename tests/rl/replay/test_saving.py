import shutil

import numpy as np
import pytest

import traxel
from tests.support.runs import assert_identical, assert_same_run, record_of, replay_of, run_python, small_awr, small_dqn
from tests.support.worlds import small_simple
from traxel import RunError, UsageError, models
from traxel.trainer.storage.backends import LocalStorage


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    with small_dqn(output_dir=folder, save_every_n=1, checkpoints_at=[32]) as trainer:
        trainer.run(256)
    return folder


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def test_each_save_writes_only_its_new_rows_and_unlisted_ones_go(saved):
    segments = record_of(saved)["logs"]["replay"]
    assert all(16 <= segment["end"] - segment["start"] <= 20 for segment in segments)
    assert [s["start"] for s in segments[1:]] == [s["end"] for s in segments[:-1]]
    listed = {
        s["name"].rpartition("/")[2] for kept in saved.glob("checkpoints/*/") for s in record_of(kept)["logs"]["replay"]
    }
    assert {path.name for path in (saved / "segments").iterdir()} == listed
    assert len(listed) < 256 / 16


@pytest.mark.parametrize("capacity", [40, 300])
def test_the_capacity_can_change_on_resume(run, saved, capacity):
    before = replay_of(run)
    with small_dqn(output_dir=run, replay_capacity=capacity) as trainer:
        trainer.run(16)
    after, size = replay_of(run), trainer.history.latest("train", "training/replay_size")[1]
    n_new = record_of(run)["logs"]["replay"][-1]["end"] - record_of(saved)["logs"]["replay"][-1]["end"]
    assert size == len(after["back"]) == min(100 + n_new, capacity)
    assert_identical(after["observation"][:-n_new], before["observation"][n_new - int(size) :])


def test_a_policy_loads_without_its_replay(run):
    shutil.rmtree(run / "segments")
    assert traxel.load_policy(run)(np.zeros(4)) in (0, 1)


def test_a_branch_takes_its_own_copy_of_the_replay(run, saved, tmp_path):
    with small_dqn(output_dir=tmp_path / "branch", resume_from=run / "checkpoints" / "32") as trainer:
        shutil.rmtree(run)
        trainer.run_until(256)
    assert_same_run(tmp_path / "branch", saved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay_capacity": 10**12}, r"takes [\d,.]+ GB, and this machine has .* Lower replay_capacity"),
        ({"batch_size": 10**12}, r"^A batch of batch_size=1,000,000,000,000 takes [\d,.]+ GB.* Lower batch_size.$"),
        ({"n_interactions_per_epoch": 1e12, "batch_size": 3}, "n_interactions_per_epoch must be at most 2,147,483,647"),
        ({"n_updates_per_round": 1e12}, "n_updates_per_round must be at most"),
        ({"replay_capacity": 10}, "must hold a few rounds"),
        ({"min_replay_size": 101}, "learning would never start"),
    ],
)
def test_a_replay_that_cannot_work_is_refused_up_front(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        small_dqn(output_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (small_dqn, {"batch_size": 10**6, "model": models.MLP((1000,))}, "batch_size=1,000,000 takes 4.0 GB"),
        (small_dqn, {"n_interactions_per_epoch": 2e9}, "n_interactions_per_epoch=2,000,000,000 takes 16.0 GB"),
        (small_awr, {"n_interactions_per_epoch": 1e8, "replay_capacity": None}, "Lower n_interactions_per_epoch"),
        (small_simple, {"world_model_batch_size": 10**9}, "Lower world_model_batch_size"),
    ],
)
def test_a_size_beyond_the_memory_is_refused_by_its_setting(monkeypatch, make, settings, message):
    monkeypatch.setattr("os.sysconf", {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": 10**6}.get)
    with pytest.raises(UsageError, match=message):
        make(**settings)


@pytest.mark.slow
def test_priorities_cost_what_is_filled_and_follow_their_rows_to_another_capacity(tmp_path):
    with small_dqn(output_dir=tmp_path, priority_exponent=0.5, replay_capacity=200_000) as trainer:
        trainer.run(48)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.pkl")) < 200_000
    with small_dqn(output_dir=tmp_path, priority_exponent=0.5, replay_capacity=64) as resumed:
        before, after = (each.state.source["replay"]["priorities"].levels[0] for each in (trainer, resumed))
    assert len(np.unique(before)) > 10
    assert_identical(before, after)


@pytest.mark.slow
def test_a_host_replay_trains_where_jax_platforms_names_only_the_accelerator():
    code = """
import jax
from jax._src import xla_bridge
xla_bridge.register_backend_factory("accelerator", xla_bridge.make_cpu_client)
from tests.support.runs import small_dqn
with small_dqn(replay_location="host") as trainer:
    trainer.run(32)
print(trainer.history.latest("train", "training/n_updates")[1])
"""
    assert float(run_python(code, JAX_PLATFORMS="accelerator")) > 0


def test_a_save_of_many_segments_that_failed_is_made_up_in_full(tmp_path, monkeypatch):
    def fail(storage, name, *parts):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("traxel.rl.replay.store._MOST_PIECE_ROWS", 2)
    with small_dqn(output_dir=tmp_path, n_eval_episodes=1, checkpoint_highest="length_mean/temperature_0.0") as trainer:
        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "write", fail)
            with pytest.raises(RunError, match="No space"):
                trainer.run(16)
        trainer.save()
    assert len(replay_of(tmp_path / "checkpoints" / "highest")["back"]) == 18
    assert record_of(tmp_path / "snapshots" / "16")["step"] == 16
