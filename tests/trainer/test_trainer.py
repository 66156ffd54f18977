"""The behaviour that every trainer shares."""

import json
import os

import numpy as np
import pytest

from tests.support import events
from tests.support.runs import assert_identical, files_of, record_of, run_python, small_loop, small_ppo
from traxel import UsageError
from traxel.trainer import linear_decay

EVALUATING = {
    "n_eval_episodes": 2,
    "eval_every_n": 1,
    "max_timestep_eval": 20,
    "learning_rate": linear_decay(0.01, 999),
}
TRAINERS = {
    "loop": lambda folder, **settings: small_loop(folder, **settings),
    "compiled": lambda folder, **settings: small_ppo("CartPole-v1", folder, **EVALUATING | settings),
    "host": lambda folder, **settings: small_ppo(
        "CartPole-v1", folder, env_backend="gymnasium", **EVALUATING | settings
    ),
}
every_trainer = pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)


def n_open_files():
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


@pytest.mark.smoke
@every_trainer
def test_reset_restores_or_initializes_without_compiling_or_leaking(make, tmp_path, compilations):
    with make(tmp_path / "a") as trainer:
        fresh = trainer.state
        trainer.run(32)
        trained, n_compiled, n_open = trainer.state, len(compilations), n_open_files()
        assert n_compiled > 0

        trainer.reset(tmp_path / "b")
        assert (trainer.step, trainer.history.modes) == (0, [])
        assert_identical(trainer.state, fresh)
        trainer.run(32)
        assert_identical(trainer.state, trained)

        trainer.reset(tmp_path / "a")
        assert_identical(trainer.state, trained)
        trainer.run(64)
        assert (trainer.step, len(compilations), n_open_files()) == (96, n_compiled, n_open)
    assert n_open_files() < n_open


@every_trainer
def test_pieces_and_extra_evaluations_do_not_change_training(make):
    with make(None) as trainer:
        trainer.run(96)
        whole = trainer.state
        trainer.reset(None)
        for _ in range(6):
            trainer.run(16)
            trainer.evaluate()
        assert_identical(trainer.state, whole)


@every_trainer
def test_no_folder_means_no_files(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with make(None) as trainer:
        trainer.train_epoch()
        trainer.save()
    assert (trainer.epoch, files_of(tmp_path)) == (1, {})
    assert {"train", "eval"} <= set(trainer.history.modes)


@pytest.mark.parametrize(
    ("should_save", "should_write", "names"),
    [
        (True, False, ["checkpoints", "model.pkl", "snapshots"]),
        (False, True, ["eval", "events", "timing", "train"]),
        (False, False, []),
    ],
)
def test_checkpoints_and_summaries_can_each_be_turned_off(tmp_path, should_save, should_write, names):
    with small_loop(tmp_path, should_save_checkpoints=should_save, should_write_summaries=should_write) as loop:
        loop.run(10)
    assert sorted(path.name.partition(".out.")[0] for path in tmp_path.iterdir()) == names
    assert len(loop.history.get("eval", "metrics/accuracy")) == 2


def test_one_event_file_for_each_folder_and_start(tmp_path):
    for _ in range(2):
        with small_loop(tmp_path, eval_frequency=1) as loop:
            loop.run(100)
            loop.writer("eval").scalar("mine", 1.0)
            loop.run(100)
    assert [len(list((tmp_path / name).iterdir())) for name in ("train", "eval", "timing")] == [2, 2, 2]
    logged = events.scalars(tmp_path / "eval")["metrics/loss"]
    assert logged == [(step, np.float32(value)) for step, value in loop.history.get("eval", "metrics/loss")]
    assert len(logged) == 400


def test_a_finished_run_says_so_and_changes_nothing(tmp_path, messages):
    with small_loop(tmp_path) as loop:
        loop.run_until(7)
    before = files_of(tmp_path)
    with small_loop(tmp_path) as loop:
        loop.run_until(7)
    assert "already finished, at step 7" in messages.text
    assert files_of(tmp_path) == before


def test_the_budget_that_comes_first_ends_the_run():
    with small_ppo() as trainer:
        trainer.run_until(steps=17, n_epochs=5)
        assert (trainer.step, trainer.epoch) == (32, 2)
        trainer.run_until(steps=1000, n_epochs=3)
        assert (trainer.step, trainer.epoch) == (48, 3)


def test_a_drawn_seed_is_kept_on_resume_and_drawn_anew_elsewhere(tmp_path):
    with small_loop(tmp_path / "a", random_seed=None) as loop:
        loop.run(1)
        seed = loop.random_seed
        loop.reset(tmp_path / "b")
        assert loop.random_seed != seed
        loop.reset(tmp_path / "a")
        assert loop.random_seed == seed == record_of(tmp_path / "a")["settings"]["random_seed"]


def test_a_closed_trainer_refuses_to_run():
    with small_loop() as loop:
        loop.close()
    with pytest.raises(UsageError, match="closed"):
        loop.run(1)


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"Cannot write to output_dir .*a file is in the way"):
        small_loop(tmp_path / "file" / "run")


def test_python_use_never_imports_gin():
    code = "import sys, traxel; traxel.rl.PPO, traxel.rl.train_rl, traxel.supervised.train; print('gin' in sys.modules)"
    assert run_python(code) == "False"


def test_state_is_replicated_and_a_checkpoint_moves_between_device_counts(tmp_path):
    code = """
import json, sys, jax
from tests.support.runs import small_loop, small_ppo
from traxel import UsageError
spread = []
for name, make in [("loop", small_loop), ("ppo", lambda folder: small_ppo(output_dir=folder, env_backend="gymnasium"))]:
    with make(f"{sys.argv[1]}/{name}") as trainer:
        trainer.run(16)
        trainer.reset(trainer.output_dir)
        spread += [len(x.devices()) * x.is_fully_replicated for x in jax.tree.leaves(trainer.state.learner)]
try:
    small_loop(task={"batch_size": 6})
except UsageError as error:
    print(json.dumps([sorted(set(spread)), str(error)]))
"""
    spread, refusal = json.loads(run_python(code, tmp_path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4"))
    assert spread == [4]
    assert "batch_size 6 does not divide over 4 devices" in refusal
    with small_loop(tmp_path / "loop", n_devices=1) as moved, small_loop(n_devices=1) as single:
        np.testing.assert_array_equal(
            moved.state.weights["dense_0"]["kernel"], record_of(tmp_path / "loop")["weights"]["dense_0/kernel"]
        )
        moved.run(4)
        single.run(20)
        assert moved.evaluate() == pytest.approx(single.evaluate(), abs=1e-5)


def test_a_budget_that_single_epochs_have_reached_still_ends_with_a_save_and_a_snapshot(tmp_path):
    with small_loop(tmp_path) as loop:
        loop.train_epoch()
        loop.train_epoch()
        loop.run_until(10)
    assert record_of(tmp_path)["step"] == record_of(tmp_path / "snapshots/10")["step"] == 10


def test_a_reset_leaves_the_first_runs_warm_start_behind(tmp_path):
    with small_loop(tmp_path / "source") as source:
        source.run(1)
    with small_loop(tmp_path / "a", init_checkpoint=tmp_path / "source", init_prefixes=["dense_0"]) as loop:
        loop.reset(tmp_path / "b")
        assert (loop.step, loop.settings["init_checkpoint"]) == (0, None)
