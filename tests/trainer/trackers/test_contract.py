"""What every stock tracker does, read back from where the real client has put it."""

import functools
import math

import numpy as np
import pytest

import traxel
from tests.support.subclasses import Shrinking
from tests.trainer.trackers.reading import in_tensorboard

PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)


def test_a_resumed_run_is_one_tracked_run_with_its_settings_curves_and_media(store, tmp_path, messages):
    run = tmp_path / "run"
    with Shrinking(run, trackers=[store.tracker()]) as first:
        first.run(4)
        first.log_summary({"picture": PIXELS, "note": "a <b>\n  c"}, "samples")
        writer = first.writer("samples")
        writer.video("film", [PIXELS, 255 - PIXELS], 4)
        writer.audio("tone", np.sin(np.arange(100)), 4)
        writer.histogram("spread", np.arange(1000), bins=600, step=4)
        writer.histogram("nothing", [np.nan], step=4)
    with pytest.raises(ZeroDivisionError), Shrinking(run, trackers=[store.tracker()]) as lost:  # noqa: PT012
        lost.run(2)
        lost.writer("eval").scalar("size", -1, 7)
        lost.writer("samples").image("picture", PIXELS, 7)
        _ = 1 / 0
    with Shrinking(run, factor=0.25, trackers=[store.tracker()]) as last:
        last.run(2)
        last.log_summary({"picture": 255 - PIXELS}, "samples")

    (tracked,) = store.runs()
    assert tracked.curves["eval/size"] == [(2, 16), (4, 4), (6, 1), (8, 1 / 16)]
    assert tracked.curves == in_tensorboard(run)
    assert (tracked.settings["factor"], tracked.settings["trainer"]) == ("0.25", "Shrinking")
    assert [(step, data[1:4]) for step, data in tracked.media["samples/picture"]] == [(4, b"PNG"), (8, b"PNG")]
    once = {name: points[0][1] for name, points in tracked.media.items() if len(points) == 1}
    assert (once["samples/film"][:3], once["samples/tone"][:4]) == (b"GIF", b"RIFF")
    assert b"999" in once["samples/spread"]
    assert b"a <b>" in once["samples/note"].replace(b"&lt;", b"<").replace(b"&gt;", b">")
    assert b"factor changed from 0.5 to 0.25" in once["train/settings_changes"]
    assert [each.message for each in messages.records if "trackers" in each.name] == []


def test_any_tag_and_any_number_has_a_curve_of_its_own(store, tmp_path):
    tags = ["top@5", "top#5", "top_5", "../../up", "a//b", "train/x", "x", "loss*", "größe", "long" * 100]
    with Shrinking(tmp_path / "run", trackers=[store.tracker()]) as run:
        run.run(2)
        for number, tag in enumerate(tags):
            run.writer("train").scalar(tag, 1000 + number, 2)
            run.writer("samples").image(tag, PIXELS, 2)
        run.writer("eval").scalar("x", math.nan, 2)
    (tracked,) = store.runs()
    numbers = {value: name for name, points in tracked.curves.items() for _, value in points}
    assert len({numbers[1000 + number] for number in range(len(tags))}) == len(tags)
    assert sum(name.startswith("samples/") for name in tracked.media) == len(tags)
    assert math.isnan(tracked.curves["eval/x"][0][1])
    assert all("samples" in path.parts for path in tmp_path.rglob("up"))


def test_runs_that_are_open_together_share_a_tracker_and_each_is_tracked_apart(store, tmp_path):
    make = functools.partial(Shrinking, trackers=[store.tracker()])
    traxel.train_group(make, tmp_path / "group", 2, sweep={"factor": [0.5]}, random_seed=0)
    tracker = store.tracker()
    with (
        make(tmp_path / "a", factor=0.25, trackers=tracker) as a,
        make(tmp_path / "b", factor=1, trackers=tracker) as b,
    ):
        a.run(2)
        b.run(2)
    assert sorted(run.curves["eval/size"] for run in store.runs()) == [[(2, 4)], [(2, 16)], [(2, 64)]]
