import functools

import numpy as np
import optax
import pytest

from tests.support import events
from tests.support.runs import assert_same_run, files_of, record_of, small_loop, small_ppo
from traxel import RunError, UsageError, load_policy, plot_runs, train_group
from traxel.jaxboard import SummaryWriter

PPO = functools.partial(small_ppo, optimizer=optax.sgd, n_passes=1)


def assert_close_to_solo(run, **settings):
    solo = run.with_name(f"solo_{run.name}")
    with PPO(output_dir=solo, **settings) as trainer:
        trainer.run_until(32)
    for name, weight in record_of(solo)["weights"].items():
        np.testing.assert_allclose(load_policy(run).weights[name], weight, atol=1e-5)


@pytest.mark.slow
def test_a_grid_is_one_program_and_resumes_exactly(tmp_path, compilations):
    grid = {"n_seeds": 2, "sweep": {"learning_rate": np.array([0.1, 0.3])}}
    runs = train_group(PPO, tmp_path / "whole", 32, random_seed=5, **grid)
    assert runs == {
        point: [tmp_path / "whole" / point / seed for seed in ("seed_5", "seed_6")]
        for point in ("learning_rate=0.1", "learning_rate=0.3")
    }
    assert [each["fun_name"] for each in compilations if "epoch" in each["fun_name"]] == ["jit(epoch_of_every_run)"]
    assert_close_to_solo(runs["learning_rate=0.3"][1], learning_rate=0.3, random_seed=6)

    train_group(PPO, tmp_path / "halves", 16, random_seed=5, **grid)
    resumed = train_group(PPO, tmp_path / "halves", 32, **grid)
    for point, folders in runs.items():
        for whole, halves in zip(folders, resumed[point], strict=True):
            assert_same_run(halves, whole)
            assert events.curves(halves) == events.curves(whole)


@pytest.mark.slow
def test_a_setting_may_follow_the_seed_and_a_run_diverges_alone(tmp_path):
    def make(output_dir, random_seed):
        return PPO(output_dir=output_dir, random_seed=random_seed, learning_rate=[0.1, 1e38, 0.3][random_seed])

    with pytest.raises(RunError, match=r"1 of the runs.*\n  seed_1: "):
        train_group(make, tmp_path, 32, n_seeds=3, random_seed=0)
    assert_close_to_solo(tmp_path / "seed_2", learning_rate=0.3, random_seed=2)


def test_loops_take_turns_keep_their_snapshots_apart_and_plot_as_a_group(tmp_path):
    make = functools.partial(small_loop, snapshot_dir=tmp_path / "snapshots")
    (runs,) = train_group(make, tmp_path / "group", 2, n_seeds=2, random_seed=0).values()
    with small_loop(tmp_path / "solo", random_seed=1) as solo:
        solo.run(2)
    assert_same_run(runs[1], tmp_path / "solo")
    assert sorted(path.name for path in (tmp_path / "snapshots").iterdir()) == ["seed_0", "seed_1"]
    plot_runs([tmp_path / "group"], tmp_path / "curves.csv")
    assert {line.rpartition(",")[2] for line in (tmp_path / "curves.csv").read_text().split()} == {"seed", "0", "1"}


def test_a_finished_group_refuses_other_settings_before_a_new_point_trains(tmp_path):
    train_group(small_loop, tmp_path, 2, sweep={"eval_frequency": [2]})
    before, other = files_of(tmp_path), functools.partial(small_loop, task={"learning_rate": 0.5})
    with pytest.raises(UsageError, match="learning_rate"):
        train_group(other, tmp_path, 2, sweep={"eval_frequency": [1, 2]})
    with pytest.raises(UsageError, match="leave out 1 of the runs"):
        train_group(small_loop, tmp_path, 2)
    assert files_of(tmp_path) == before


def test_no_two_runs_share_a_folder_for_their_trajectories(tmp_path):
    def make(**settings):
        return PPO(trajectory_dump_dir=tmp_path / "dump", **settings)

    with pytest.raises(RunError, match=r"seed_1: trajectory_dump_dir is .*, as for seed_0"):
        train_group(make, tmp_path / "group", 0, n_seeds=2, random_seed=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"steps": None}, "no budget"),
        ({"n_seeds": 0}, "n_seeds"),
        ({"n_seeds": 1001}, "at most 1,000"),
        ({"sweep": ["gamma=[0.9]"]}, "must be a dict"),
        ({"sweep": {"gamma": 0.9}}, "must be a list"),
        ({"sweep": {"gamma": [0.9, np.float64(0.9)]}}, "would share a folder"),
        ({"sweep": {"gamm": [0.9]}}, "Did you mean 'gamma'"),
        ({"sweep": {"optimizer": [optax.sgd]}}, "cannot name a folder"),
        ({"sweep": {"env_kwargs": [["a", "memory://me:hunter2@b"]]}}, "holds a secret"),
        ({"sweep": {"random_seed": [1, 2]}}, "Set n_seeds"),
        ({"make_trainer": functools.partial(PPO, random_seed=3)}, "would be ignored"),
        ({"make_trainer": lambda **_: None}, "must return a trainer"),
        ({"make_trainer": lambda **_: small_loop()}, "must pass output_dir and random_seed"),
    ],
)
def test_bad_groups_are_refused_before_a_folder_is_made(tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        train_group(**{"make_trainer": PPO, "output_dir": tmp_path / "group", "steps": 16} | given)
    assert not (tmp_path / "group").exists()


@pytest.mark.slow
def test_a_group_shows_its_mean_and_interval_as_one_curve(tmp_path):
    runs = train_group(small_loop, tmp_path, 10, n_seeds=3, random_seed=0)[""]
    losses = np.array([[value for _, value in events.scalars(run / "eval")["metrics/loss"]] for run in runs])
    shown, before = events.scalars(tmp_path), files_of(tmp_path)
    np.testing.assert_allclose(shown["Overview/loss/eval/over_seeds"], np.c_[[5, 10], losses.mean(axis=0)], rtol=1e-6)
    # One resample in 27 draws the lowest seed three times, which is more than the interval leaves out.
    for edge, expected in {"lower": losses.min(axis=0), "upper": losses.max(axis=0)}.items():
        np.testing.assert_allclose(
            shown[f"with_spread/loss/eval/over_seeds/{edge}"], np.c_[[5, 10], expected], rtol=1e-6
        )
    assert all(events.descriptions(tmp_path).values())
    train_group(small_loop, tmp_path, 10, n_seeds=3)
    assert files_of(tmp_path) == before
    with SummaryWriter(tmp_path) as writer:
        writer.scalar("baseline", 1, step=7)
    for root_events in runs[0].glob("*tfevents*"):  # As if an earlier release had trained it.
        root_events.unlink()
    train_group(small_loop, tmp_path, 10, n_seeds=3)
    assert events.scalars(tmp_path) == shown | {"baseline": [(7, 1)]}
    train_group(small_loop, tmp_path, 15, n_seeds=3)
    assert events.scalars(tmp_path)["baseline"] == [(7, 1)]
    assert [step for _, step, _ in events.stored(tmp_path) if step].count(10) == len(shown)
    assert [step for step, _ in events.scalars(tmp_path)["Overview/loss/eval/over_seeds"]] == [5, 10, 15]
