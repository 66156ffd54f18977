"""What a folder holds when a run begins, what it keeps by default, and what is saved on leaving it."""

import functools
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import traxel
from tests.support.envs import Counter
from tests.support.runs import assert_identical, blobs, files_of, record_of, small_dqn, small_loop, small_ppo
from traxel import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.models import MLP
from traxel.supervised import EvalTask, Loop, TrainTask, cross_entropy
from traxel.trainer.starting.changes import Change, of_training


def test_a_new_folder_has_its_seed_and_weights_at_once(tmp_path):
    with small_loop(tmp_path, random_seed=None) as loop:
        record, first = record_of(tmp_path), loop.state
    assert (record["step"], record["settings"]["random_seed"]) == (0, loop.random_seed)
    with small_loop(tmp_path, random_seed=None) as again:
        assert again.random_seed == loop.random_seed
        assert_identical(again.state, first)
    with small_loop(tmp_path, random_seed=None, model=MLP((4, 3))) as fixed:  # Nothing was trained, so nothing binds.
        fixed.run(1)
    assert (fixed.random_seed, fixed.changes) == (loop.random_seed, [])


@pytest.mark.parametrize("subfolder", ["", "train", "eval", "samples", "first_task/train"])
def test_a_folder_with_curves_and_no_checkpoint_is_refused(tmp_path, subfolder):
    with SummaryWriter(tmp_path / subfolder) as writer:
        writer.scalar("metrics/loss", 1.0, 5)
    before = files_of(tmp_path)
    with pytest.raises(UsageError, match=r"has curves, in .* but no checkpoint.*Choose another output_dir"):
        small_loop(tmp_path)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_run_that_is_refused_at_its_start_leaves_nothing(tmp_path, is_branch):
    with small_dqn(output_dir=tmp_path / "old") as old:
        old.run(16)
    origin = tmp_path / "old" if is_branch else None
    with (
        pytest.raises(UsageError, match="no budget"),
        small_dqn(output_dir=tmp_path / "new", resume_from=origin) as new,
    ):
        new.run_until()
    assert list((tmp_path / "new").iterdir()) == []


def test_leaving_a_folder_saves_and_staying_goes_back(tmp_path):
    def step_after(leave):
        trainer.train_epoch()
        leave()
        return record_of(tmp_path / "a")["step"]

    with small_ppo(output_dir=tmp_path / "a", save_every_seconds=None) as trainer:
        trainer.train_epoch()
        assert step_after(lambda: trainer.reset(tmp_path / "b")) == 32
        trainer.reset(tmp_path / "a")
        assert (step_after(lambda: trainer.reset(tmp_path / "b" / ".." / "a")), trainer.step) == (32, 32)
        assert (step_after(trainer.reset), trainer.step) == (32, 32)
        assert step_after(trainer.close) == 48


def test_closing_keeps_an_evaluation_of_the_trained_weights_but_no_weights_that_were_only_tried(tmp_path):
    with small_loop(tmp_path, eval_at=[99]) as loop:
        loop.train_epoch()
        loop.evaluate()
    assert record_of(tmp_path / "checkpoints" / "best")["step"] == 5
    with small_loop(tmp_path, eval_at=[99]) as loop:
        loop.run(5)
        trained = record_of(tmp_path)["weights"]
        loop.update_weights_and_state({"dense_0/bias": np.ones(8)})
        loop.evaluate()
    assert_identical(record_of(tmp_path)["weights"], trained)


def test_a_run_that_has_not_trained_starts_from_the_weights_that_it_is_given_now(tmp_path):
    def model(value):
        return lambda key, x: {"w": jnp.full((4, 3), value[0])}, lambda weights, x: x @ weights["w"]

    for value in (1.0, 7.0):
        with small_loop(tmp_path, model=model(np.array([value]))) as loop:
            assert loop.weights["w"][0, 0] == record_of(tmp_path)["weights"]["w"][0, 0] == value


def test_a_copy_of_the_users_own_in_the_place_of_the_best_weights_is_set_aside(tmp_path):
    with small_loop(tmp_path) as loop:
        loop.run(5)
        shutil.copytree(tmp_path / "checkpoints" / "5", tmp_path / "checkpoints" / "best", dirs_exist_ok=True)
        loop.reset()
        loop.run(5)
    assert [files_of(folder) for folder in tmp_path.glob("set_aside/*")] == [files_of(tmp_path / "checkpoints" / "5")]


def test_a_finished_branch_is_refused_other_settings_every_time(tmp_path):
    with small_loop(tmp_path / "old") as old:
        old.run(5)
    for _ in range(2):
        branch = small_loop(tmp_path / "new", resume_from=tmp_path / "old", random_seed=7)
        with pytest.raises(UsageError, match="is finished"):
            branch.run_until(5)
        branch.close()
    with small_loop(tmp_path / "new") as branch:
        branch.run_until(5)


def test_a_macro_bears_on_training_only_if_what_uses_it_does():
    bindings = {"train.steps": "%N", "train.save_every_n": "%A", "A": "%B", "PPO.gamma": "%G", "x.y": "%NN"}
    changes = [Change(0, name, "1", "2") for name in ("N", "B", "G", "QUERIED")]
    assert [change.name for change in of_training(changes, bindings)] == ["G", "QUERIED"]


def test_an_error_in_the_block_saves_nothing(tmp_path):
    with small_loop(tmp_path, save_every_seconds=None) as loop:
        loop.train_epoch()
        loop.train_epoch()
        loop.__exit__(KeyError, KeyError(), None)
    assert record_of(tmp_path)["step"] == 5


def test_the_best_weights_are_kept_by_default_and_outlast_a_resume(tmp_path, caplog):
    inputs, labels = blobs()
    misleading = {"labeled_data": (inputs, (labels + 1) % 3), "learning_rate": 0.05}  # So evaluation only gets worse.
    with small_loop(tmp_path, task=misleading, n_checkpoints_to_keep=1) as loop:
        loop.train_epoch()
        best = record_of(tmp_path)["weights"]
        loop.run(10)
        loop.reset(tmp_path)
        loop.run(10)
    assert np.argmin([loss for _, loss in loop.history.get("eval", "metrics/loss")]) == 0
    for step in ("best", 5):
        assert_identical(traxel.load_model(tmp_path, step=step).weights, best)
    assert caplog.records == []
    assert not {"slots", "source", "logs"} & record_of(tmp_path / "checkpoints" / "best").keys()


def test_the_best_weights_are_those_of_the_present_data(tmp_path):
    inputs, labels = blobs()
    for shift in (0, 1):  # The second labels are wrong, so their loss is the higher.
        evaluation = EvalTask((inputs, (labels + shift) % 3), {"loss": cross_entropy})
        task = TrainTask((inputs, labels), learning_rate=0.1)
        with Loop(MLP((3,)), task, evaluation, tmp_path, random_seed=0, allow_new_data=True) as loop:
            loop.run(10)
    assert traxel.load_model(tmp_path, step="best").training_step == 20
    assert [record_of(folder)["step"] for folder in tmp_path.glob("set_aside/*")] == [10]


def test_a_finished_run_is_refused_settings_that_it_would_never_train_with(tmp_path):
    with small_ppo(output_dir=tmp_path) as trainer:
        trainer.run_until(32)
    before = files_of(tmp_path)
    with small_ppo(output_dir=tmp_path, save_every_n=3, n_checkpoints_to_keep=1) as trainer:
        trainer.run_until(32)
    with small_ppo(output_dir=tmp_path, gamma=0.5, random_seed=7) as trainer:
        with pytest.raises(UsageError, match=r"(?s)is finished.*gamma changed.*random_seed changed.*Raise the budget"):
            trainer.run_until(32)
        assert files_of(tmp_path) == before | {".lock": b""}
        trainer.run_until(48)
        trainer.run_until(48)
    assert record_of(tmp_path)["settings"]["gamma"] == 0.5


def test_the_record_keeps_the_start_that_the_run_had(tmp_path):
    with small_loop(tmp_path / "b") as loop:
        loop.run(1)
        shutil.copytree(tmp_path / "b", tmp_path / "c")
        loop.reset(tmp_path / "a", init_checkpoint=tmp_path / "b")
        loop.run(1)
        for unused in (tmp_path / "c", None):
            loop.reset(tmp_path / "a", init_checkpoint=unused)
            loop.run(1)
    record = record_of(tmp_path / "a")
    assert (record["changes"], record["settings"]["init_checkpoint"]) == ([], str(tmp_path / "b"))


def make_counter(api_key, url):
    return Counter()


def test_no_secret_is_written_or_printed_and_a_new_one_is_no_change(tmp_path, messages):
    for word in ("first-s3cret", "second-s3cret"):
        env = functools.partial(make_counter, api_key=word, url=f"ftp://ann:{word}@127.0.0.1/x")
        with small_ppo(env, tmp_path) as trainer:
            trainer.run(16)
    assert [name for name, data in files_of(tmp_path).items() if b"s3cret" in data] == []
    assert ("s3cret" in messages.text, trainer.changes) == (False, [])


def test_a_model_that_memory_cannot_hold_is_refused_from_its_shapes(tmp_path):
    with pytest.raises(UsageError, match=r"layer_widths=\[1000000, 1000000, 3\].* takes 12,000.\d GB.*dense_1/kernel"):
        small_loop(tmp_path / "run", model=MLP((1_000_000, 1_000_000, 3)))
    assert not (tmp_path / "run").exists()
