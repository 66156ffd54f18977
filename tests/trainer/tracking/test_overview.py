"""What a run shows first: its overview, its layout, the columns of HParams, and the tables in the Text tab."""

import functools
import re
import shutil

import gin
import jax
import optax
import pytest
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from tests.support import events
from tests.support.resumable import small_cloning
from tests.support.runs import REPOSITORY, small_loop, small_ppo
from tests.trainer.test_formats import OFFLINE
from traxel import UsageError, load_history, supervised
from traxel.cli.main import main
from traxel.jaxboard import SummaryWriter
from traxel.trainer import Metric
from traxel.trainer.tracking.overview import Overview

STORED = REPOSITORY / "tests/trainer/formats/1"


def charts_of(folder):
    layout = Layout.FromString(events.read(folder).Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    return {chart.title: chart for category in layout.category for chart in category.chart}


@pytest.fixture(scope="module")
def ppo_run(tmp_path_factory):
    settings = {"n_eval_episodes": 3, "eval_every_n": 5, "eval_temperatures": (1.0, 0.5)}
    with small_ppo("CartPole-v1", folder := tmp_path_factory.mktemp("ppo"), **settings) as trainer:
        trainer.run(160)
    return folder


def test_the_overview_repeats_both_returns_with_the_spread_as_a_band(ppo_run):
    overview, evaluated = events.scalars(ppo_run), events.scalars(ppo_run / "eval")
    means, stds = (dict(evaluated[f"eval/raw_reward_{name}/temperature_0.5"]) for name in ("mean", "std"))
    assert list(means) == [80, 160]
    assert all(stds.values())
    assert overview["Overview/episode_return/train"] == events.scalars(ppo_run / "rl")["rl/avg_return"]
    assert dict(overview["Overview/episode_return/eval"]) == means
    (band,) = charts_of(ppo_run)["episode return"].margin.series
    for tag, sign in [(band.value, 0), (band.lower, -1), (band.upper, 1)]:
        assert dict(evaluated[tag]) == pytest.approx({step: means[step] + sign * stds[step] for step in means})
        assert events.scalars(ppo_run / "rl")[tag] == overview["Overview/episode_return/train"]


def test_the_score_sorts_before_every_other_tag(ppo_run):
    assert min(tag for _, tag in events.curves(ppo_run)) == "Overview/episode_return/eval"


def test_compiling_is_timed_apart(ppo_run):
    timings = events.scalars(ppo_run / "timing")
    assert timings["timing/compilation"][0][0] == 16
    assert {step for step, _ in timings["timing/compilation"]} <= {16, 32, 96}  # The last follows an evaluation.


def test_a_loop_shows_training_beside_evaluation_loss_and_its_first_metric(tmp_path):
    with small_loop(tmp_path, train_sample_size=8) as loop:
        loop.run(10)
    overview, charts = events.scalars(tmp_path), charts_of(tmp_path)
    for title, folders in {"loss": ["eval", "train", "train_sample"], "accuracy": ["eval", "train_sample"]}.items():
        drawn = [tag for pattern in charts[title].multiline.tag for tag in overview if re.match(pattern, tag)]
        assert [overview[tag] for tag in drawn] == [events.scalars(tmp_path / f)[f"metrics/{title}"] for f in folders]


def test_a_run_that_declares_no_headline_shows_what_it_evaluates():
    overview = Overview([Metric("loss")])
    assert overview.points("eval", {"fid": 3.0}) == {("", "Overview/fid/eval"): 3.0}
    assert overview.points("train", {"loss": 1.0}) == {}


def test_a_spread_needs_a_headline():
    with pytest.raises(UsageError, match="no headline"):
        Metric("score", spread="score_std")


def test_two_bands_of_one_chart_need_two_folders():
    with pytest.raises(UsageError, match="a mode of its own"):
        Overview([Metric("a", headline="score/a", spread="a_std"), Metric("b", headline="score/b")])


def test_a_resume_takes_the_overview_back_and_leaves_the_users_curves_beside_it(tmp_path):
    with small_loop(tmp_path / "run") as loop:
        loop.run(10)
        shutil.copytree(tmp_path / "run", tmp_path / "at_10")
        loop.run(10)
    for events_file in (tmp_path / "run").glob("*tfevents*"):
        shutil.copy(events_file, tmp_path / "at_10")
    with SummaryWriter(tmp_path / "at_10") as writer:
        writer.scalar("by_episode", 1, step=500)
    with small_loop(tmp_path / "at_10") as loop:
        loop.run(2)
    shown = events.scalars(tmp_path / "at_10")
    assert ([step for step, _ in shown["Overview/loss/eval"]], shown["by_episode"]) == ([5, 10, 12], [(500, 1)])


def test_an_overview_that_has_lost_points_gets_them_back(tmp_path):
    with small_loop(tmp_path) as loop:
        loop.run(10)
    with SummaryWriter(tmp_path, start_step=0) as writer:
        writer.scalar("own", 1, step=1)
    with small_loop(tmp_path) as loop:
        loop.run(5)
    assert [step for tag, step, _ in events.stored(tmp_path) if tag == "Overview/loss/eval"] == [5, 10, 15]


def test_the_users_copy_of_the_settings_stays_in_hparams(tmp_path):
    for _ in range(2):
        with small_loop(tmp_path) as loop:
            if not loop.step:
                loop.writer("own").hparams(loop.settings)
                loop.writer("eval").hparams({"note": 1})
            loop.run(5)
    assert (events.hparams(tmp_path / "own")["trainer"], events.hparams(tmp_path / "eval")) == ("Loop", {"note": 1})


def test_text_that_was_given_by_position_has_no_column(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.hparams({"schedule": functools.partial(max, "sesame", 3, unit="steps")})
    assert events.hparams(tmp_path) == {"schedule": "max", "schedule.1": 3, "schedule.unit": "steps"}


def test_a_trainer_counts_only_its_own_compiling(tmp_path):
    with small_loop(tmp_path) as loop:
        loop.run(10)
        jax.jit(lambda x: 7 * x)(1.0)
        loop.run(5)
    assert 15 not in dict(events.scalars(tmp_path / "timing")["timing/compilation"])


def test_a_folder_of_runs_has_no_history(tmp_path):
    with small_loop(tmp_path / "a") as loop:
        loop.run(5)
    with pytest.raises(UsageError, match="output_dir of a run"):
        load_history(tmp_path)


def test_a_branch_has_its_parents_overview(tmp_path):
    with small_loop(tmp_path / "parent") as parent:
        parent.run(10)
    with small_loop(tmp_path / "branch", resume_from=tmp_path / "parent") as branch:
        branch.run(5)
    assert (
        events.scalars(tmp_path / "branch")["Overview/loss/eval"]
        == (events.scalars(tmp_path / "branch/eval")["metrics/loss"])
    )
    assert all(text for folder in ("", "train") for text in events.descriptions(tmp_path / "branch" / folder).values())
    assert len(events.scalars(tmp_path / "branch")["Overview/loss/eval"]) == 3


def test_a_run_of_the_first_release_gains_a_whole_overview_and_keeps_one_row_in_hparams(tmp_path):
    run = shutil.copytree(STORED / "cloning", tmp_path / "run")
    assert events.hparams(run / "train")["trainer"] == "BehaviorCloning"
    with small_cloning(None, run, **OFFLINE | {"dataset": STORED / "dataset"}) as trainer:
        trainer.run(16)
    losses = events.scalars(run / "train")["train/cloning_loss"]
    assert (events.scalars(run)["Overview/loss/train"], len(losses)) == (losses, 3)
    assert events.hparams(run)["trainer"] == "BehaviorCloning"
    assert not [tag for tag, _, _ in events.stored(run / "train") if "hparams" in tag]


@pytest.fixture(scope="module")
def loop_run(tmp_path_factory):
    optimizer = functools.partial(optax.adamw, weight_decay=0.25)
    task = {"optimizer": optimizer, "learning_rate": optax.linear_schedule(0.5, 0.0, 40)}
    folder = tmp_path_factory.mktemp("loop")
    with small_loop(folder, task=task, callbacks=[supervised.EarlyStopping(patience=7)]) as loop:
        loop.run(1)
    return folder


def test_hparams_name_each_object_and_give_its_arguments_columns(loop_run):
    expected = {"optimizer": "adamw", "optimizer.weight_decay": 0.25, "learning_rate.transition_steps": 40}
    expected |= {"model": "MLP", "model.dropout": 0.1, "model.activation_fn": "relu", "model.layer_widths": "[8, 3]"}
    expected |= {"model.layer_widths.0": 8, "callbacks.0.EarlyStopping.patience": 7}
    columns = events.hparams(loop_run)
    assert columns.items() >= expected.items()
    assert [name for name in columns if re.search("save|snapshot|checkpoints|summaries|devices|resume", name)] == []


def test_the_text_tab_has_the_settings_and_the_model(loop_run):
    (settings,), (model,) = (events.texts(loop_run / "train", tag) for tag in ("notes/settings", "notes/model"))
    rows = dict(line.split(maxsplit=1) for line in settings.splitlines())
    assert rows.items() >= {"optimizer": "adamw(weight_decay=0.25)", "save_every_seconds": "auto"}.items()
    cells = [re.split("  +", line.strip()) for line in model.splitlines()]
    assert ["dense_0/kernel", "[4, 8]", "float32", "32"] in cells
    assert cells[-1] == ["in all", str(4 * 8 + 8 + 8 * 3 + 3)]


@pytest.mark.slow
def test_hparams_have_a_column_for_each_number_bound_in_gin_and_none_twice(tmp_path):
    bindings = ["train.steps=1", "train.optimizer=@optax.adamw", "epsilon=0.125", "optax.adamw.eps=%epsilon"]
    flags = ["--config_file=mlp_digits", f"--output_dir={tmp_path}", *(f"--config={each}" for each in bindings)]
    try:
        assert main(["train", *flags, "--sweep=optax.adamw.weight_decay=[0.01, 0.5]"]) == 0
    finally:
        gin.clear_config()
    shown = [events.hparams(folder) for folder in sorted(tmp_path.glob("*/seed_*"))]
    assert [(each["optax.adamw.weight_decay"], each["optax.adamw.eps"]) for each in shown] == [
        (0.01, 0.125),
        (0.5, 0.125),
    ]
    assert [name for name in shown[0] if "dropout" in name] == ["model.dropout"]
