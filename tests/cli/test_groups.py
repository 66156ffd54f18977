import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.support import events
from tests.support.kills import kill_before_writing
from tests.support.runs import assert_same_run, files_of, record_of
from traxel import inspect_run, load_history, load_policy
from traxel.cli.main import main
from traxel.results.groups import read_group
from traxel.results.statistics import interquartile_mean

SMALL = """
train_rl.env_name = 'CartPole-v1'
train_rl.steps = 64
train_rl.random_seed = 5
PPO.model = @MLP
MLP.layer_widths = (4,)
PPO.n_envs = 2
PPO.n_interactions_per_epoch = 32
PPO.n_passes = 1
PPO.n_eval_episodes = 0
PPO.optimizer = @optax.sgd
"""
DIGITS = ("train", "--config_file=mlp_digits", "--config=train.steps=2", "--output_dir=group")


@pytest.mark.slow
def test_a_sweep_is_one_program_whose_members_are_runs_that_resume_and_fail_alone(traxel, compilations):
    Path("small.gin").write_text(SMALL)
    sweep = ("train-rl", "--config_file=small.gin", "--n_seeds=2", "--sweep=PPO.learning_rate=[0.1, 1e38]")
    result = traxel(*sweep, "--output_dir=whole")
    assert (result.status, "2 of the runs could not go on" in result.err, "interquartile mean" in result.out) == (
        1,
        True,
        True,
    )
    assert [
        each["fun_name"] for each in compilations if "epoch" in each["fun_name"] or "collect" in each["fun_name"]
    ] == ["jit(epoch_of_every_run)"]

    member = "PPO.learning_rate=0.1/seed_6"
    traxel("train-rl", f"--config_file=whole/{member}/config.gin", "--output_dir=solo")
    for name, weight in record_of("solo")["weights"].items():
        np.testing.assert_allclose(load_policy(f"whole/{member}").weights[name], weight, atol=1e-5)

    # As after a kill between two members' saves.
    shutil.copytree("whole", "broken")
    for later in ("checkpoints/64", "snapshots"):
        shutil.rmtree(f"broken/{member}/{later}")
    shutil.copy(f"broken/{member}/checkpoints/32/model.pkl", f"broken/{member}/model.pkl")
    traxel("train-rl", "--output_dir=broken")
    assert_same_run(f"broken/{member}", f"whole/{member}")
    assert events.curves(f"broken/{member}") == events.curves(f"whole/{member}")


@pytest.mark.slow
def test_any_number_that_sets_no_shape_shares_a_program(traxel):
    bindings = "PPO.learning_rate = @reduce_on_plateau()\nreduce_on_plateau.value = 0.1\nPPO.n_eval_episodes = 1"
    Path("small.gin").write_text(SMALL.replace("PPO.n_eval_episodes = 0", bindings))
    sweeps = ["--sweep=optax.sgd.momentum=[0.1, 0.9]", "--sweep=PPO.n_passes=[1, 2]"]
    result = traxel("train-rl", "--config_file=small.gin", "--output_dir=group", *sweeps)
    assert (result.status, result.out.count("Training 2 runs in one program")) == (0, 2)
    first, member = (f"group/optax.sgd.momentum={momentum},PPO.n_passes=2/seed_5" for momentum in (0.1, 0.9))
    traxel("train-rl", f"--config_file={member}/config.gin", "--output_dir=solo")
    solo, own, other = (record_of(run)["weights"]["value_head/kernel"] for run in ("solo", member, first))
    np.testing.assert_allclose(own, solo, atol=1e-5)
    assert np.abs(other - solo).max() > 1e-2


PRIZE = """
import gin, jax
from gymnasium import spaces
from traxel import rl

@gin.configurable
def prize(value, is_doubled):
    return 2 * jax.numpy.float32(value) if is_doubled else value

@gin.configurable
class Giving(rl.CompiledEnv):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)
    def reset(self, key):
        return (), 0
    def step(self, state, action, key):
        return rl.EnvStep((), 0, prize(), True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("sweep", "returns"), [("prize.value=[1, 5]", [1, 5]), ("prize.is_doubled=[1, 0]", [6, 3])])
def test_each_point_keeps_its_own_bindings_for_what_is_traced_later(traxel, sweep, returns):
    Path("prizes.py").write_text(PRIZE)
    own = "train_rl.env_name = @Giving\nPPO.n_eval_episodes = 1\nprize.value = 3\nprize.is_doubled = 0"
    Path("small.gin").write_text(SMALL)
    Path("own.gin").write_text(f"import prizes\ninclude 'small.gin'\n{own}")
    assert traxel("train-rl", "--config_file=own.gin", "--output_dir=group", f"--sweep={sweep}").status == 0
    for run, expected in zip(read_group(Path("group")).folders(), returns, strict=True):
        history = load_history(f"group/{run}")
        assert history.latest("rl", "rl/avg_return") == (64, expected)
        assert history.latest("eval", "eval/raw_reward_mean/temperature_0.0") == (64, expected)


@pytest.mark.slow
def test_a_group_commits_as_one(traxel):
    Path("small.gin").write_text(SMALL)
    group = ("train-rl", "--config_file=small.gin", "--n_seeds=2")

    def kill_at(file, nth):
        kill_before_writing(file, nth, *group, f"--output_dir={Path(file).parts[0]}")

    kill_at("early/seed_6/checkpoints/64/model.pkl", 1)
    assert [record_of(f"early/seed_{seed}")["step"] for seed in (5, 6)] == [32, 32]
    kill_at("late/seed_5/model.pkl", 3)
    assert [record_of(f"late/seed_{seed}/checkpoints/64")["step"] for seed in (5, 6)] == [64, 64]
    for folder in ("whole", "early", "late"):
        assert traxel(*group, f"--output_dir={folder}").status == 0
    for member in ("early/seed_5", "early/seed_6", "late/seed_5", "late/seed_6"):
        assert_same_run(member, f"whole/{Path(member).name}")
        assert events.curves(member) == events.curves(f"whole/{Path(member).name}")


@pytest.mark.slow
def test_other_runs_train_in_turn_and_are_plotted_together(traxel):
    result = traxel(*DIGITS, "--config=train.random_seed=0", "--n_seeds=2", "--sweep=MLP.layer_widths=[(10,), (4, 10)]")
    assert result.status == 0
    assert record_of("group/MLP.layer_widths=_4_10/seed_1")["weights"]["dense_0/bias"].shape == (4,)
    losses = [
        record_of(f"group/MLP.layer_widths=_10/seed_{seed}")["history"]["eval"]["metrics/loss"]["values"][0]
        for seed in (0, 1)
    ]
    assert f"{np.mean(losses):.4g}" in result.out
    assert (
        traxel("plot", "group", "--tag=eval/metrics/loss", "--to=curves.csv").status
        == traxel("plot", "group", "--to=curves.png").status
        == 0
    )
    rows = list(csv.DictReader(Path("curves.csv").read_text().splitlines()))
    assert [(row["label"], row["seed"], float(row["value"])) for row in rows[:2]] == [
        ("group MLP.layer_widths=_10", str(seed), loss) for seed, loss in enumerate(losses)
    ]


@pytest.mark.slow
def test_a_refused_point_costs_no_other_and_the_folder_alone_keeps_every_points_bindings(traxel):
    Path("two.gin").write_text("include 'mlp_digits'\ntrain.optimizer = @optax.sgd\noptax.sgd.momentum = 0.5")
    sweep = "--sweep=train.optimizer=[@optax.adam, 3, @optax.sgd]"
    result = traxel(
        "train",
        "--config_file=two.gin",
        "--config=train.steps=0",
        "--config=train.random_seed=0",
        "--output_dir=group",
        sweep,
    )
    assert (result.status, "must be an Optax optimizer" in result.err) == (1, True)
    traxel("train", "--output_dir=group", "--config=train.steps=1")
    assert record_of("group/train.optimizer=_optax.sgd/seed_0")["bindings"]["optax.sgd.momentum"] == "0.5"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "group"
    bindings = [
        "--config=train.random_seed=0",
        "--n_seeds=2",
        "--sweep=train.lr_schedule_fn=[0.1, 0.2]",
        "--config=MLP.layer_widths=(10,)",
    ]
    assert main([*DIGITS[:-1], f"--output_dir={folder}", *bindings]) == 0
    return folder


MEMBERS = [f"train.lr_schedule_fn={rate}/seed_{seed}" for rate in (0.1, 0.2) for seed in (0, 1)]


def test_each_member_is_scored_and_shown(traxel, finished):
    losses = {name: record_of(finished / name)["history"]["eval"]["metrics/loss"]["values"][-1] for name in MEMBERS}
    result = json.loads(traxel("evaluate", finished, "--json").out)
    assert {name: each["metrics"]["loss"] for name, each in result["members"].items()} == pytest.approx(losses)
    first, second = sorted(losses[name] for name in MEMBERS[:2])
    expected = {"n_runs": 2, "iqm": (first + second) / 2, "low": first, "high": second}
    assert result["points"]["train.lr_schedule_fn=0.1"]["loss"] == pytest.approx(expected)
    history, shown = load_history(finished), " ".join(traxel("inspect", finished).out.split())
    for name, loss in losses.items():
        assert history.get(f"{name}/eval", "metrics/loss") == [(2, loss)]
        assert f"{name} 2 metrics/loss {loss:.4g}" in shown
    assert inspect_run(finished)["members"][MEMBERS[3]] == inspect_run(finished / MEMBERS[3])
    assert f"such as {finished / MEMBERS[0]}" in traxel("export", finished, "--format=stablehlo").err


def test_a_member_that_cannot_be_scored_fails_the_command_but_no_other(traxel, finished):
    shutil.copytree(finished, "group")
    for name in MEMBERS[1:]:
        shutil.rmtree(f"group/{name}")
    result = traxel("evaluate", "group")
    assert (result.status, MEMBERS[0] in result.out, "interquartile mean" in result.out) == (1, True, True)
    assert "3 of the runs could not be scored" in result.err
    assert "does not exist" in traxel("inspect", "group").out


def test_the_exports_of_two_points_get_two_names(traxel, finished, tmp_path):
    for name in MEMBERS[::2]:
        assert traxel("export", finished / name, "--format=safetensors").status == 0
    assert set(files_of(tmp_path)) == {f"group_train.lr_schedule_fn={rate}_seed_0_2.safetensors" for rate in (0.1, 0.2)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=digits.batch_size=8"], "batch_size"),
        (["--config=digits.batch_size=8", "--sweep=train.lr_schedule_fn=[0.05, 0.1, 0.2]"], "batch_size"),
        (["--config=train.random_seed=7"], "leave out 4 of the runs"),
        (["--n_seeds=1"], "leave out 2 of the runs"),
        (["--sweep=train.lr_schedule_fn=[0.1, 0.3]"], "leave out 2 of the runs"),
    ],
)
def test_a_finished_group_refuses_other_settings_and_stays_as_it_is(traxel, finished, flags, message):
    before = files_of(shutil.copytree(finished, "group"))
    result = traxel("train", "--output_dir=group", *flags)
    assert (result.status, message in result.err) == (2, True), result.err
    assert files_of("group") == before


@pytest.mark.slow
def test_a_groups_config_holds_only_what_its_runs_trained_with(traxel, finished):
    config = Path(shutil.copytree(finished, "group"), "config.gin")
    before = config.read_text()
    assert ("train.lr_schedule_fn =" in before, "train.steps = 2" in before) == (False, True)
    assert traxel("train", "--output_dir=group", "--config=train.steps=1").status == 0
    assert config.read_text() == before
    assert traxel("train", "--output_dir=group", "--config=train.steps=3", "--config=MLP.dropout=0.25").status == 0
    assert "MLP.dropout = 0.25" in config.read_text()
    assert [record_of(f"group/{name}")["bindings"]["MLP.dropout"] for name in MEMBERS] == ["0.25"] * 4


def test_the_interquartile_mean_and_its_interval_match_scipy():
    scores = np.random.default_rng(0).exponential(size=18)
    interval = stats.bootstrap(
        [scores], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    ).confidence_interval
    iqm, low, high = interquartile_mean(scores)
    assert (iqm, (low, high)) == (pytest.approx(stats.trim_mean(scores, 0.25)), pytest.approx(tuple(interval), rel=0.1))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--sweep=MLP.dropout=0.1", "give a list of values"),
        ("--sweep=MLP.dropuot=[0.1]", "Did you mean 'dropout'"),
        ("--sweep=MLP.dropout=[0.1, 0.1]", "would share a folder"),
        ("--sweep=PPO.gamma=[0.9]", "has no effect"),
        ("--sweep=train.random_seed=[1, 2]", "by --n_seeds"),
        ("--sweep=train.steps=[1, 2]", "would be ignored, because train.steps is swept"),
        ("--sweep=train.init_checkpoint=['memory://me:hunter2@a/b']", "may hold a secret"),
        ("--n_seeds=1e9", "at most 1,000"),
    ],
)
def test_bad_groups_are_refused_before_a_folder_is_made(traxel, flag, message):
    result = traxel(*DIGITS, flag)
    assert (result.status, message in result.err, Path("group").exists()) == (2, True, False), result.err
