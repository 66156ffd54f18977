import csv
import functools
import json
import shutil
import subprocess
import sys

import hypothesis
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

import traxel
from tests.support import events
from tests.support.bowl import Bowl, loss_of
from tests.support.runs import assert_same_run, files_of, python_environment, record_of, small_loop, small_ppo
from traxel import RunError, UsageError
from traxel.groups.grid import Choice
from traxel.studies import sampling
from traxel.studies.records import COMPLETE, Trial
from traxel.studies.space import Dimension
from traxel.trainer import EarlyStopping

STUDY = {"steps": 8, "search": {"x": "uniform(0, 1)", "y": [0, 1]}, "n_seeds": 2, "n_final_seeds": 2, "random_seed": 10}
SMALL = STUDY | {"n_seeds": 1, "n_final_seeds": 1}


def trials_of(folder):
    with (folder / "trials.csv").open() as file:
        return sorted(csv.DictReader(file), key=lambda row: int(row["trial"]))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, traxel.tune(Bowl, folder, n_trials=8, **STUDY)


def test_the_worse_half_stops_at_each_rung_and_the_best_is_scored_on_fresh_seeds(study):
    folder, result = study
    trials = trials_of(folder)

    def score(row, seeds, step):
        return np.mean([loss_of(float(row["x"]), int(row["y"]), seed, step) for seed in seeds])

    for batch, steps in ((trials[:6], [8, 8, 4, 2, 2, 2]), (trials[6:], [8, 2])):
        for row, step in zip(sorted(batch, key=lambda row: score(row, [0], 1)), steps, strict=True):
            assert (row["state"], int(row["step"])) == ("complete" if step == 8 else "pruned", step)
            assert float(row["score"]) == pytest.approx(score(row, [10, 11], step))
            assert [record_of(folder / f"trials/{row['trial']}/seed_{seed}")["step"] for seed in (10, 11)] == [step] * 2
    best = min(trials, key=lambda row: score(row, [0], 1))
    assert result["settings"] == {"x": float(best["x"]), "y": int(best["y"])}
    assert result["fresh_score"]["iqm"] == pytest.approx(score(best, [12, 13], 8))
    assert json.loads((folder / "best.json").read_text()) == result
    names = {"batches", "best.json", "final", "importance.png", "study.json", "trials", "trials.csv"}
    assert {path.name for path in folder.iterdir()} == names


def test_a_finished_study_trains_nothing_and_takes_more_trials(study, tmp_path):
    folder = shutil.copytree(study[0], tmp_path / "moved")
    before, trials = files_of(folder / "trials"), trials_of(folder)
    assert traxel.tune(Bowl, folder, 8, search=STUDY["search"]) == study[1]
    assert files_of(folder / "trials") == before
    traxel.tune(Bowl, folder, 8, search=STUDY["search"], n_trials=9)
    assert (trials_of(folder)[:8], len(trials_of(folder))) == (trials, 9)


def test_a_study_stands_for_its_final_group(study):
    (score,) = traxel.compare_runs(study[0])["scores"]
    assert score["final"]["iqm"] == pytest.approx(study[1]["fresh_score"]["iqm"])
    (score,) = traxel.compare_runs(study[0] / f"trials/{study[1]['trial']}")["scores"]
    assert score["final"]["iqm"] == pytest.approx(study[1]["search_score"])
    with pytest.raises(UsageError, match="study"):
        traxel.train_group(Bowl, study[0], 8)
    with pytest.raises(UsageError, match="study"):
        Bowl(study[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 16}, "steps was 8, and is 16"),
        ({"search": {"x": "uniform(0, 2)", "y": [0, 1]}}, "the search was"),
        ({"n_seeds": 3}, "n_seeds was 2"),
        ({"random_seed": 0}, "random_seed was 10"),
        ({"highest": "x"}, "the score was the lowest"),
        ({"prune": False}, "prune was True"),
        ({"n_trials": 7}, "the study has 8"),
        ({"n_final_seeds": 1}, "n_final_seeds was 2"),
    ],
)
def test_a_change_that_would_spoil_the_comparison_is_refused(study, change, message):
    before = files_of(study[0])
    with pytest.raises(UsageError, match=message):
        traxel.tune(Bowl, study[0], **STUDY | change)
    assert files_of(study[0]) == before


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("study.json", '"n_seeds": 2', '"n_seeds": "2"'),
        ("study.json", "{", ""),
        ("batches/6/batch.json", '"number": 7', '"number": 3'),
        ("batches/0/batch.json", '"y": ', '"y": 5'),
    ],
)
def test_a_damaged_record_is_named(study, tmp_path, file, old, new):
    path = shutil.copytree(study[0], tmp_path / "copy") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=f"{file} is damaged"):
        traxel.tune(Bowl, tmp_path / "copy", **STUDY)


def test_failed_trials_cost_no_other_and_few_choices_are_each_tried_once(tmp_path):
    result = traxel.tune(Bowl, tmp_path, **SMALL | {"search": {"y": [-1, 99, 5, 2]}, "prune": False})
    rows = {row["y"]: row for row in trials_of(tmp_path)}
    assert {y: row["state"] for y, row in rows.items()} == {
        "-1": "failed",
        "99": "failed",
        "5": COMPLETE,
        "2": COMPLETE,
    }
    assert ("negative" in rows["-1"]["error"], "not finite" in rows["99"]["error"]) == (True, True)
    assert result["settings"] == {"y": 2}


def test_a_study_whose_every_trial_fails_says_why(tmp_path):
    with pytest.raises(RunError, match=r"No trial has reached its budget.*not finite"):
        traxel.tune(functools.partial(Bowl, y=99), tmp_path, **SMALL | {"search": {"x": [1, 2]}})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (functools.partial(small_loop, eval_frequency=8, callbacks=[EarlyStopping(patience=2, highest="loss")]), 20),
        (
            functools.partial(small_ppo, n_eval_episodes=1, eval_every_n=3, stop_at_return=1, env_backend="gymnasium"),
            128,
        ),
    ],
    ids=["early stopping", "stop at a return"],
)
def test_pruning_leaves_no_trace_in_a_trial_that_completes(tmp_path, make, steps):
    for prune in (True, False):
        study = SMALL | {"steps": steps, "search": {"n_snapshots_to_keep": [1, 2]}, "prune": prune}
        traxel.tune(make, tmp_path / str(prune), **study)
    pruned, whole = (tmp_path / f"{prune}/trials/0/seed_10" for prune in (True, False))
    assert_same_run(pruned, whole)
    assert events.curves(pruned) == events.curves(whole)


def test_a_study_needs_checkpoints(tmp_path):
    with pytest.raises(UsageError, match="should_save_checkpoints"):
        traxel.tune(functools.partial(Bowl, should_save_checkpoints=False), tmp_path, **STUDY)


def test_any_metric_can_be_the_score(tmp_path):
    assert traxel.tune(Bowl, tmp_path, **SMALL | {"search": {"x": [0.3, 9]}}, highest="x")["settings"] == {"x": 9}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"steps": None}, "no budget"),
        ({"search": {}}, "must be a dict"),
        ({"search": {"x": (0, 1)}}, "a range or two choices"),
        ({"search": {"x": "log(0, 1)"}}, "above 0"),
        ({"search": {"x": "uniform(1, 0)"}}, "smaller number first"),
        ({"search": {"x": "int(0.5, 3)"}}, "whole numbers"),
        ({"search": {"x": "normal(0, 1)"}}, "or a range"),
        ({"search": {"x": [1]}}, "nothing to choose"),
        ({"search": {"x": [1, 1]}}, "twice"),
        ({"search": {"x": ["a", "s3://me:hunter2@b"]}}, "secret"),
        ({"search": {"random_seed": [1, 2]}}, "n_seeds"),
        ({"search": {"z": [1, 2]}}, "'z'"),
        ({"search": {"y": [-1, -2]}}, "must not be negative"),
        ({"search": {"y": [1, 2]}, "n_trials": 3}, "2 combinations"),
        ({"n_trials": 1001}, "at most 1,000"),
        ({"n_seeds": 0}, "n_seeds"),
        ({"highest": "x", "lowest": "loss"}, "both set"),
        ({"lowest": "los"}, "loss"),
    ],
)
def test_a_bad_study_is_refused_and_leaves_no_file(tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        traxel.tune(Bowl, tmp_path / "study", **STUDY | given)
    assert files_of(tmp_path) == {}


def dimension(name, kind, *values):
    return Dimension(kind, [Choice(name, name, value) for value in values])


def test_the_search_closes_in_on_the_optimum_and_finds_what_matters():
    space, trials = [dimension("rate", "log", 1e-6, 1.0), dimension("idle", "uniform", 0.0, 1.0)], []
    for number in range(40):
        params = sampling.propose(space, trials, number, 0, is_high=True)
        trials.append(Trial(number, params, COMPLETE, [-abs(np.log10(params["rate"]) + 4)]))
    # Blind draws lie 1.5 from the optimum, by the median.
    assert np.median([-trial.scores[0] for trial in trials[20:]]) < 1
    assert sampling.importances(space, trials, is_high=True)["rate"] > 0.7


@hypothesis.given(st.sampled_from(["log", "uniform"]), st.floats(1e-12, 1e6), st.floats(1e-6, 1e6), st.floats(0, 1))
def test_a_rounded_value_stays_in_its_range_and_near_the_drawn_one(kind, low, ratio, share):
    high = low * (1 + ratio)
    drawn = low + share * (high - low)
    rounded = dimension("x", kind, low, high).rounded(drawn)
    assert low <= rounded <= high
    assert abs(rounded - drawn) <= 1e-3 * (min(drawn, high - low) if kind == "log" else high - low)


@pytest.mark.slow
def test_later_batches_compile_nothing_and_each_trial_trains_with_its_own_numbers(tmp_path, compilations):
    make = functools.partial(small_ppo, optimizer=optax.sgd, n_passes=1, n_eval_episodes=1)
    search = {"learning_rate": "log(0.01, 0.3)", "gamma": "uniform(0.5, 0.9)"}
    traxel.tune(make, tmp_path / "study", **SMALL | {"steps": 32, "search": search, "n_trials": 12, "prune": False})
    assert [each["fun_name"] for each in compilations].count("jit(epoch_of_every_run)") == 1
    last = trials_of(tmp_path / "study")[-1]
    with make(output_dir=tmp_path / "solo", random_seed=10, **{name: float(last[name]) for name in search}) as solo:
        solo.run_until(32)
    for name, weight in record_of(tmp_path / "solo")["weights"].items():
        np.testing.assert_allclose(record_of(tmp_path / "study/trials/11/seed_10")["weights"][name], weight, atol=1e-5)


WORKER = """
import os, pathlib, sys, time
import traxel
from tests.support.bowl import Bowl

class Meeting(Bowl):
    def train_step(self, key, clock):
        pathlib.Path(f"worker_{os.getpid()}").touch()
        while len(list(pathlib.Path().glob("worker_*"))) < 2:
            time.sleep(0.05)
        print(self.output_dir, self.step)
        return super().train_step(key, clock)

traxel.tune(Meeting, "study", 8, search={"x": "uniform(0, 1)"}, n_trials=12, n_seeds=1, n_final_seeds=1)
"""


@pytest.mark.slow
def test_two_processes_share_a_study_and_take_no_step_twice(tmp_path):
    options = {"cwd": tmp_path, "env": python_environment(), "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER], **options) for _ in range(2)]
    try:
        steps = [worker.communicate(timeout=90)[0].splitlines() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    per_batch = 2 * 8 + 4 + 3 * 2
    assert (sorted(map(len, steps)), len({*steps[0], *steps[1]})) == ([per_batch, per_batch + 8], 2 * per_batch + 8)
    trials = trials_of(tmp_path / "study")
    assert (len({row["x"] for row in trials}), {row["state"] for row in trials}) == (12, {"complete", "pruned"})
    assert events.scalars(next(tmp_path.glob("study/final/*/seed_*/eval")))["loss"][-1][0] == 8
