import csv
import functools
import itertools
import time

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import traxel
from tests.results.test_comparison import write_runs
from tests.support.runs import small_ppo
from traxel import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.rl import vmapped_runs


def assert_no_text_overlaps_or_is_cut(figure):
    FigureCanvasAgg(figure).draw()
    (legend,) = figure.legends
    texts = [*legend.get_texts(), legend.get_title()]
    for axes in figure.axes:
        texts.append(axes.title)
        for axis in (axes.xaxis, axes.yaxis):
            low, high = axis.get_view_interval()
            texts += [axis.label, *(tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high)]
    boxes = {text: text.get_window_extent() for text in texts if text.get_text()}
    assert [(a, b) for a, b in itertools.combinations(boxes, 2) if boxes[a].overlaps(boxes[b])] == []
    assert [text for text, box in boxes.items() if not all(figure.bbox.contains(*at) for at in box.corners())] == []


@pytest.mark.parametrize(
    ("x_axis", "x", "name"), [("step", [10, 20], "steps"), ("time", [2, 4], "training time (seconds)")]
)
def test_seeds_make_one_named_line_with_a_named_band(tmp_path, x_axis, x, name):
    figure = traxel.plot_runs(**write_runs(tmp_path, {"a": [[0, 1], [2, 3], [4, 5], [90, 99]]}), x_axis=x_axis)
    ((axes,), (legend,)) = figure.axes, figure.legends
    np.testing.assert_allclose(axes.lines[0].get_xydata(), np.c_[x, [3, 4]])
    assert (axes.get_xlabel(), axes.get_ylabel(), len(axes.collections)) == (name, "evaluation return", 1)
    assert "Interquartile mean of 4 seeds, with its 95% bootstrap" in legend.get_title().get_text().replace("\n", " ")


@pytest.mark.parametrize(("n_labels", "length"), [(2, 3), (3, 200), (24, 40)])
def test_no_labels_overlap(tmp_path, n_labels, length):
    curves = {f"{n} " + "PPO.learning_rate=0.0003,".ljust(length, "x")[:length]: [[n, 1e6]] for n in range(n_labels)}
    runs = write_runs(tmp_path, curves, "a_very_long_tag/" * 8 + "loss")
    for tags in ("*loss", "*"):
        assert_no_text_overlaps_or_is_cut(traxel.plot_runs(**runs, tags=tags, smoothing=0.5))


def test_a_seed_counts_as_far_as_it_has_trained(tmp_path):
    runs = write_runs(tmp_path, {"a": [[1, 1], [7], [100]]})
    with SummaryWriter(runs["runs"][1] / "eval") as writer:
        writer.scalar("other", 0, 20)
    np.testing.assert_allclose(traxel.plot_runs(**runs).axes[0].lines[0].get_ydata(), [36, 4])


def test_a_time_axis_is_refused_without_timings(tmp_path):
    (run,) = write_runs(tmp_path, {"a": [1]})["runs"]
    next(run.glob("timing/*")).unlink()
    with pytest.raises(UsageError, match="has no timings"):
        traxel.plot_runs(run, x_axis="time")


@pytest.mark.slow
def test_each_environment_has_a_panel_and_a_score_and_a_shared_program_counts_as_time(tmp_path, monkeypatch):
    for_runs = vmapped_runs.Programs.for_runs

    def slowed(*arguments):
        program = for_runs(*arguments)
        return lambda runs: time.sleep(0.2) or program(runs)

    monkeypatch.setattr(vmapped_runs.Programs, "for_runs", slowed)
    environments, make = ["CartPole-v1", "MountainCar-v0"], functools.partial(small_ppo, n_passes=1, n_eval_episodes=1)
    traxel.train_group(make, tmp_path / "group", 32, n_seeds=2, sweep={"env": environments}, random_seed=0)
    given = {"runs": tmp_path / "group", "labels": "PPO"}
    figure = traxel.plot_runs(**given, tags="eval/raw_reward_mean/*")
    assert [(axes.get_title(), axes.get_xlabel()) for axes in figure.axes] == [
        (name, "environment steps") for name in environments
    ]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["PPO"]
    assert_no_text_overlaps_or_is_cut(figure)
    scores = traxel.compare_runs(**given, threshold={"MountainCar-v0": -200})["scores"]
    assert [(score["environment"], "threshold" in score) for score in scores] == list(
        zip(environments, [False, True], strict=True)
    )

    traxel.plot_runs(**given, to=tmp_path / "a.csv", tags="eval/raw_reward_mean/*", x_axis="time")
    rows = [row for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines()) if row["step"] == "32"]
    assert [(row["environment"], row["seed"]) for row in rows] == list(itertools.product(environments, "01"))
    assert min(float(row["seconds"]) for row in rows) >= 0.2
