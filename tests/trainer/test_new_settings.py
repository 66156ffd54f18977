"""New settings on an old run, and new runs from old weights."""

import re
import shutil

import numpy as np
import optax
import pytest

from tests.support import events
from tests.support.runs import assert_identical, assert_same_run, files_of, record_of, small_loop, small_ppo
from traxel import UsageError
from traxel.models import MLP
from traxel.trainer import linear_decay


@pytest.fixture
def run(tmp_path):
    with small_loop(tmp_path / "run", save_every_n=1) as loop:
        loop.run(10)
    return tmp_path / "run"


def test_a_new_rate_applies_and_is_reported_and_recorded(run, caplog):
    with small_loop(run, task={"learning_rate": 0}) as loop:
        before = loop.state.weights
        loop.run(10)
        assert_identical(loop.state.weights, before)
    line = "At step 10, learning_rate changed from 0.001 to 0.0."
    assert line in caplog.text
    assert line in events.texts(run / "train", "settings_changes")[-1]
    assert {"step": 10, "name": "learning_rate", "old": "0.001", "new": "0.0"} in record_of(run)["changes"]


def test_a_new_batch_size_keeps_the_step_the_optimizer_and_the_place_in_the_data(run):
    with small_loop(run, task={"batch_size": 16}) as loop:
        assert_identical(
            loop.state.learner.slots[0][0].mu["dense_0"]["bias"], record_of(run)["slots"]["0/0/mu/dense_0/bias"]
        )
        loop.run(1)
    record = record_of(run)
    assert (record["step"], record["slots"]["0/0/count"], record["source"]["positions/0"]) == (11, 11, 10 * 8 + 16)
    assert [step for step, _ in loop.history.get("eval", "metrics/loss")] == [5, 10, 11]


@pytest.mark.parametrize(
    "changed",
    [
        {"n_envs": 4, "n_interactions_per_epoch": 40, "batch_size": 10, "gamma": 0.5},
        {"env_backend": "gymnasium", "normalize_rewards": False, "max_gradient_norm": None},
    ],
)
def test_ppo_goes_on_with_other_environments(tmp_path, caplog, changed):
    with small_ppo(output_dir=tmp_path, normalize_rewards=True) as trainer:
        trainer.run(32)
        before = trainer.state
    with small_ppo(output_dir=tmp_path, **{"normalize_rewards": True} | changed) as trainer:
        assert_identical(trainer.state.learner[:3], before.learner[:3])
        if "n_envs" in changed:
            assert trainer.state.learner.extras["reward_scale"].moments.n_seen == 32
        trainer.train_epoch()
    assert set(changed) == {change.name for change in trainer.changes}
    steps = [step for step, _ in trainer.history.get("train", "train/entropy")]
    assert steps == [16, 32, 32 + changed.get("n_interactions_per_epoch", 16)]
    assert "The resume is inexact, and new episodes begin" in caplog.text


def test_a_larger_budget_moves_no_schedule_and_one_past_its_end_is_refused(tmp_path):
    for budget in (40, 100):
        with small_loop(tmp_path, task={"learning_rate": linear_decay(1e-3, 100)}) as loop:
            loop.run_until(budget)
    rates = dict(loop.history.get("train", "training/learning_rate"))
    assert [rates[step] for step in (40, 45, 100)] == pytest.approx([6e-4, 5.5e-4, 0])
    before = files_of(tmp_path)
    with (
        pytest.raises(UsageError, match="decayed to zero by step 100"),
        small_loop(tmp_path, task={"learning_rate": linear_decay(1e-3, 100)}) as loop,
    ):
        loop.run_until(200)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model": MLP((8, 8, 3))},
            r"(?s)dense_1/kernel: float32\[8, 3\] in the checkpoint, float32\[8, 8\] now.*dense_2/bias: absent",
        ),
        ({"task": {"optimizer": optax.sgd}}, "another optimizer"),
    ],
)
def test_a_change_of_shapes_is_refused_and_the_folder_is_untouched(run, settings, message):
    before = files_of(run)
    with pytest.raises(UsageError, match=message):
        small_loop(run, **settings)
    assert files_of(run) == before


def test_any_kept_checkpoint_can_be_resumed_in_a_new_folder(run, tmp_path):
    before = files_of(run)
    for budget in (7, 10):
        with small_loop(tmp_path / "branch", resume_from=run / "checkpoints" / "5", init_checkpoint="gone") as loop:
            assert loop.step == {7: 5, 10: 7}[budget]
            loop.run_until(budget)
    assert_same_run(tmp_path / "branch", run, with_history=False)
    assert [step for step, _ in events.scalars(tmp_path / "branch" / "eval")["metrics/loss"]] == [5, 7, 10]
    with pytest.raises(UsageError, match="give a new output_dir"):
        small_loop(run, resume_from=run / "checkpoints" / "5")
    assert files_of(run) == before


def test_init_checkpoint_copies_weights_only_and_only_once(run, tmp_path, messages):
    with small_loop(tmp_path / "new", init_checkpoint=run, random_seed=1) as loop:
        loop.save()
        record = record_of(tmp_path / "new")
        assert_identical(record["weights"], record_of(run)["weights"])
        assert (record["step"], record["slots"]["0/0/count"], record["history"]) == (0, 0, {})
        assert "Copied 4 of 4 arrays" in messages.text
        loop.run(3)
        trained = loop.state
        shutil.rmtree(run)
        loop.reset(tmp_path / "new", init_checkpoint=run)
        assert_identical(loop.state, trained)


def test_a_prefix_copies_and_renames_part_of_a_model(run, tmp_path, messages):
    with small_ppo(output_dir=tmp_path / "fresh") as fresh:
        fresh.save()
    with small_ppo(
        output_dir=tmp_path / "warm", init_checkpoint=run, init_prefixes={"dense_0": "torso/dense_0"}
    ) as warm:
        warm.save()
    copied = {f"torso/{name}": record_of(run)["weights"][name] for name in ("dense_0/bias", "dense_0/kernel")}
    assert_identical(record_of(tmp_path / "warm")["weights"], record_of(tmp_path / "fresh")["weights"] | copied)
    assert np.any(copied["torso/dense_0/bias"])
    assert re.search(r"Copied 2 of 9 arrays.* keep their first values:\n  policy_head/bias", messages.text)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_prefixes": ["dense"]}, "Nothing in init_checkpoint .* matches the prefix 'dense'.* dense_0, dense_1"),
        ({"model": MLP((8, 5))}, "(?s)does not fit this model.*init_prefixes"),
        ({"init_checkpoint": "nowhere"}, "no checkpoint at nowhere: it does not exist"),
        ({"init_checkpoint": None, "init_prefixes": ["dense_0"]}, "no effect without init_checkpoint"),
    ],
)
def test_bad_warm_starts(run, settings, message):
    with pytest.raises(UsageError, match=message):
        small_loop(**{"init_checkpoint": run} | settings)
