import json
from pathlib import Path

import pytest

from tests.support import events
from tests.support.kills import kill_before_writing
from tests.support.runs import assert_same_run, files_of, record_of

PPO = """
train_rl.env_name = 'CartPole-v1'
train_rl.steps = 128
train_rl.random_seed = 5
PPO.model = @MLP
MLP.layer_widths = (4,)
PPO.n_envs = 2
PPO.n_interactions_per_epoch = 16
PPO.n_passes = 1
PPO.n_eval_episodes = 2
PPO.optimizer = @optax.sgd
"""
DIGITS = ("tune", "--config_file=mlp_digits", "--config=train.steps=4", "--n_seeds=1", "--n_final_seeds=1")


@pytest.mark.slow
def test_a_study_that_is_killed_three_times_ends_as_an_unbroken_one(traxel):
    Path("small.gin").write_text(PPO)
    study = ("tune", "--config_file=small.gin", "--search=PPO.learning_rate=log(0.01, 1)", "--n_trials=7")
    study += ("--n_seeds=1", "--n_final_seeds=2")
    whole = traxel(*study, "--output_dir=whole")
    assert (whole.status, whole.err) == (0, "")
    best = json.loads(Path("whole/best.json").read_text())
    moments = ("trials/3/seed_5/model.pkl", 3), ("batches/0/batch.json", 2), (f"{best['group']}/seed_7/model.pkl", 2)
    for file, nth in moments:
        kill_before_writing(f"killed/{file}", nth, *study, "--output_dir=killed")
    assert traxel("tune", "--output_dir=killed").status == 0
    for name in ("trials.csv", "best.json", "best.gin"):
        assert Path("killed", name).read_text() == Path("whole", name).read_text()
    runs = [path.relative_to("whole") for path in Path("whole").glob("*/*/seed_*")]
    assert len(runs) == 7 + 2
    for run in runs:
        assert_same_run("killed" / run, "whole" / run)
        assert events.curves("killed" / run) == events.curves("whole" / run)


@pytest.mark.slow
def test_best_gin_repeats_the_final_run_whatever_was_searched(traxel):
    search = "--search=train.optimizer=[@optax.adam, @optax.sgd]", "--search=MLP.layer_widths=[(10,), (4, 10)]"
    result = traxel(*DIGITS, *search, "--config=train.random_seed=0", "--n_trials=3", "--output_dir=study")
    assert (result.status, "traxel train --config_file=study/best.gin" in result.out) == (0, True)
    assert traxel("train", "--config_file=study/best.gin", "--config=train.random_seed=1", "--output_dir=b").status == 0
    (final,) = Path("study/final").glob("*/seed_1")
    assert_same_run("b", final)
    shown = record_of(final)["history"]["eval"]["metrics/loss"]["values"][-1]
    assert f"{shown:.4g}" in result.out

    edited = Path("study/best.gin").read_text() + "MLP.dropout = 0.5\n"
    Path("study/best.gin").write_text(edited)
    assert traxel("tune", "--output_dir=study").status == 0
    assert Path("study/best.gin.edited").read_text() == edited


@pytest.mark.slow
def test_decays_follow_a_searched_budget_in_later_trials_and_in_best_gin(traxel):
    flags = (
        "--config_file=ppo_cartpole",
        "--search=train_rl.steps=[256, 512]",
        "--config=PPO.n_passes=1",
        "--n_seeds=1",
        "--n_final_seeds=1",
    )
    assert traxel("tune", *flags, "--n_trials=1", "--output_dir=study").status == 0
    assert traxel("tune", "--n_trials=2", "--output_dir=study").status == 0
    length = "linear_decay.decay_steps"
    records = [record_of(run) for run in Path("study/trials").glob("*/seed_*")]
    assert {each["step"]: each["bindings"][length] for each in records} == {256: "256", 512: "512"}
    steps = json.loads(Path("study/best.json").read_text())["settings"]["train_rl.steps"]
    assert f"decay_steps = {steps}\n" in Path("study/best.gin").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to search"),
        (["--search=MLP.dropuot=uniform(0, 0.5)"], "dropout"),
        (["--search=MLP.dropout=0.5"], "or a range"),
        (["--search=MLP.dropout=[0, 0.5]", "--config=MLP.dropout=0.1"], "would be ignored"),
        (["--search=MLP.dropout=[0, 0.5]", "--search=MLP.dropout=[0.1, 0.2]"], "each setting once"),
        (["--search=PPO.gamma=[0.9, 0.99]"], "PPO.gamma"),
        (["--search=MLP.dropout=[0, 0.5]", "--highest=acuracy"], "accuracy"),
    ],
)
def test_a_bad_study_is_refused_and_leaves_no_file(traxel, tmp_path, flags, message):
    result = traxel(*DIGITS, *flags, "--output_dir=study")
    assert (result.status, files_of(tmp_path)) == (2, {})
    assert message in result.err
