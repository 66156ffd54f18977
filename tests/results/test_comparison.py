import csv
import functools
import json
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

import traxel
from tests.support.bowl import Bowl
from tests.support.runs import files_of
from traxel import UsageError
from traxel.cli.main import main
from traxel.jaxboard import SummaryWriter
from traxel.results.statistics import interquartile_mean, probability_of_improvement

RETURN = "eval/raw_reward_mean/temperature_0.0"
# Scores on two tasks. The figures that they are held to are rliable 1.2.0's, whose intervals are drawn at random.
A = [[310, 480, 500, 122, 455, 390, 500, 275, 468, 430], [-150, -320, -171, -900, -205, -188, -160, -1210, -240, -199]]
B = [[200, 410, 500, 95, 330, 360, 150, 290], [-400, -260, -880, -1100, -171, -620, -530, -350]]


def write_runs(folder, curves_by_label, tag=RETURN):
    """A curve has a point every 10 steps, and each of those epochs takes 2 seconds."""
    runs, labels = [], []
    for index, (label, curves) in enumerate(curves_by_label.items()):
        for seed, values in enumerate(curves):
            runs.append(run := folder / f"{index}_{seed}")
            labels.append(label)
            with SummaryWriter(run / "eval") as scores, SummaryWriter(run / "timing") as timings:
                for epoch, value in enumerate(np.atleast_1d(values), start=1):
                    scores.scalar(tag, value, 10 * epoch)
                    timings.scalar("timing/epoch", 2, 10 * epoch)
    return {"runs": runs, "labels": labels}


def test_the_figures_are_those_of_rliable(tmp_path):
    comparison = traxel.compare_runs(**write_runs(tmp_path, {"a": A[0], "b": B[0]}))
    expected = [(422.16667, 323.67, 477.5), (295, 175, 397.5)]
    for score, (iqm, *interval) in zip(comparison["scores"], expected, strict=True):
        assert score["final"]["iqm"] == pytest.approx(iqm)
        assert [score["final"]["low"], score["final"]["high"]] == pytest.approx(interval, rel=0.02)
    (found,) = comparison["improvements"]
    assert (found["probability"], found["verdict"], comparison["notes"]) == (pytest.approx(0.7125), "unclear", [])
    assert [found["low"], found["high"]] == pytest.approx([0.44375, 0.9375], abs=0.025)
    probability, *interval = probability_of_improvement(A, B)
    assert (probability, interval) == (pytest.approx(0.721875), pytest.approx([0.53125, 0.89375], abs=0.025))


SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=9)


@hypothesis.given(SCORES, SCORES)
def test_the_estimates_are_scipys(xs, ys):
    assert interquartile_mean(xs).value == pytest.approx(stats.trim_mean(xs, 0.25))
    expected = stats.mannwhitneyu(xs, ys).statistic / (len(xs) * len(ys))
    assert probability_of_improvement([xs], [ys]).value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("n_seeds", "tag", "verdict"), [(4, RETURN, "too few seeds to tell"), (5, RETURN, "better"), (5, "loss", "worse")]
)
def test_the_verdict_heeds_the_direction_and_the_number_of_seeds(tmp_path, n_seeds, tag, verdict):
    comparison = traxel.compare_runs(**write_runs(tmp_path, {"a": range(10, 10 + n_seeds), "b": range(5)}, tag))
    assert comparison["improvements"][0]["verdict"] == verdict
    assert ["too few seeds" in note for note in comparison["notes"]] == [True] * (n_seeds < 5)


def test_a_run_that_never_reaches_the_threshold_counts_as_the_slowest(tmp_path):
    curves = {"a": [[5, 9, 4], [1, 2, 7], [1, 1, 1]], "b": [[9, 9, 9], [1, 1, 1], [1, 1, 1]]}
    a, b = traxel.compare_runs(**write_runs(tmp_path, curves), threshold=5)["scores"]
    assert a["threshold"] == {"value": 5, "n_reached": 2, "steps": 30, "seconds": 6}
    assert b["threshold"] == {"value": 5, "n_reached": 1, "steps": None, "seconds": None}
    assert (a["final"]["iqm"], a["best"]["iqm"]) == pytest.approx((4, 17 / 3))


def test_notes_name_what_would_mislead(tmp_path):
    runs = write_runs(tmp_path, {"a": [[1, 2], [1]], "b": [[3]]})
    next(runs["runs"][1].glob("eval/*")).unlink()
    notes = traxel.compare_runs(**runs)["notes"]
    assert "0_1 is left out" in notes[0]
    assert "different steps, 10 to 20" in notes[-1]


def test_a_run_that_has_diverged_counts_against_its_settings(tmp_path):
    comparison = traxel.compare_runs(**write_runs(tmp_path, {"a": [0.1] * 5 + [math.nan] * 7, "b": [0.2] * 12}, "loss"))
    (found,) = comparison["improvements"]
    assert (found["probability"], found["verdict"]) == (pytest.approx(5 / 12), "unclear")
    assert [(score["n_runs"], score["n_diverged"]) for score in comparison["scores"]] == [(12, 7), (12, 0)]


def test_of_many_the_leader_meets_each_other(tmp_path):
    comparison = traxel.compare_runs(**write_runs(tmp_path, {str(n): [-abs(n - 3)] for n in range(7)}))
    assert [each["label"] + each["over"] for each in comparison["improvements"]] == ["30", "31", "32", "34", "35", "36"]


def test_groups_are_split_into_points_and_only_their_differences_are_shown(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    traxel.train_group(Bowl, "group", 2, n_seeds=2, sweep={"x": [0.3, 0.8]})
    traxel.train_group(functools.partial(Bowl, x=0.3, y=1), "other", 2)
    assert main(["compare", "group", "other", "--json"]) == 0
    comparison = json.loads(capsys.readouterr().out)
    assert comparison["settings"] == {
        "x": {"group x=0.3": "0.3", "group x=0.8": "0.8", "other": "0.3"},
        "y": {"group x=0.3": "0", "group x=0.8": "0", "other": "1"},
    }
    assert [score["n_runs"] for score in comparison["scores"]] == [2, 2, 1]


def test_every_format_has_the_figures_and_keeps_labels_as_text(tmp_path, capsys):
    given = write_runs(tmp_path, {"=a|<b>": [1, 2, 6], "c": [0]})
    flags = [*map(str, given["runs"]), *(f"--label={label}" for label in given["labels"])]
    for suffix in ("json", "csv", "md"):
        assert main(["compare", *flags, "--threshold=2", f"--to={tmp_path}/out.{suffix}"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "=a|<b> 3 10 3 (1 to 6) 3 (1 to 6) 2 2 of 3 10 2.0 s" in printed
    assert "too few seeds to tell" in printed
    assert json.loads((tmp_path / "out.json").read_text()) == traxel.compare_runs(**given, threshold=2)
    row, _ = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["label"], row["final_iqm"], row["probability:c"]) == ("'=a|<b>", "3.0", "1.0")
    assert r"| =a\|\<b\> | 3 | 10 | 3 (1 to 6) |" in (tmp_path / "out.md").read_text()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"to": "a.xlsx"}, r"must end in \.json"),
        ({"labels": ["a"]}, "2 folders and 1 labels"),
        ({"highest": "retrun"}, "retrun"),
        ({"threshold": math.nan}, "threshold"),
        ({"threshold": {"Pong": 1}}, "environment in threshold"),
        ({"runs": [], "labels": []}, "runs is empty"),
    ],
)
def test_bad_comparisons(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    runs = write_runs(tmp_path, {"a": [1], "b": [2]})
    before = files_of(tmp_path)
    with pytest.raises(UsageError, match=message):
        traxel.compare_runs(**runs | {"to": "a.csv"} | given)
    assert files_of(tmp_path) == before
