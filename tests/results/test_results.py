import collections
import csv
import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

import traxel
from tests.support import events
from tests.support.runs import files_of, small_dqn, small_loop
from traxel import UsageError
from traxel.jaxboard import SummaryWriter
from traxel.trainer.storage.backends import LocalStorage


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with small_loop(folder, checkpoint_highest="accuracy") as loop:
        loop.run(10)
    with small_loop(folder, checkpoint_highest="accuracy", task={"learning_rate": 0.01}) as loop:
        loop.run(10)
    return folder


def write_curve(folder, tag, points, **options):
    with SummaryWriter(folder / "train", **options) as writer:
        for step, value in points:
            writer.scalar(tag, value, step)


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_inspection(run):
    before, found = files_of(run), traxel.inspect_run(run)
    assert (found["kind"], found["trainer"], found["step"], found["n_weights"]) == ("model", "Loop", 20, 5 * 8 + 9 * 3)
    assert found["weights"]["dense_1/kernel"] == {"shape": [8, 3], "dtype": "float32"}
    assert found["changes"] == [{"step": 10, "name": "learning_rate", "old": "0.001", "new": "0.01"}]
    losses = events.scalars(run / "eval")["metrics/loss"]
    for name, (step, value) in {"latest": losses[-1], "highest": max(losses, key=lambda point: point[1])}.items():
        assert found["metrics"]["eval"]["metrics/loss"][name] == {"step": step, "value": pytest.approx(value)}
    assert {file["path"] for file in found["files"] if file["is_whole"]} == set(map(str, run.rglob("model.pkl")))
    assert traxel.inspect_run(run, step=10)["settings"]["learning_rate"] == 0.001
    assert files_of(run) == before


def test_inspection_names_each_damaged_file(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "model.pkl").unlink()
    (copy / "snapshots/10/model.pkl").write_bytes(b"")
    found = traxel.inspect_run(copy)
    problems = [file["problem"] for file in found["files"] if not file["is_whole"]]
    assert (found["step"], problems[0], len(problems)) == (20, f"{copy}/model.pkl is missing", 2)
    assert problems[1].startswith(f"{copy}/snapshots/10/model.pkl is damaged")
    for path in copy.rglob("model.pkl"):
        path.write_bytes(b"")
    assert [file["is_whole"] for file in traxel.inspect_run(copy)["files"]] == [False] * len(found["files"])


def test_inspection_reads_each_segment_once_and_blames_only_the_checkpoints_that_need_it(tmp_path, monkeypatch):
    with small_dqn(output_dir=tmp_path, save_every_n=1, min_replay_size=100, n_snapshots_to_keep=0) as trainer:
        trainer.run(48)
    segments = sorted((tmp_path / "segments").glob("replay-*"), key=lambda path: int(path.name.split("-")[1]))
    segments[-1].write_bytes(b"")
    reads, read = collections.Counter(), LocalStorage.read
    monkeypatch.setattr(LocalStorage, "read", lambda self, name: reads.update([Path(name).name]) or read(self, name))
    health = {file["step"]: file["is_whole"] for file in traxel.inspect_run(tmp_path)["files"]}
    assert ([reads[segment.name] for segment in segments], health) == ([1, 1, 1], {16: True, 32: True, 48: False})


def test_the_history_has_what_tensorboard_shows(run):
    history = traxel.load_history(run)
    for mode in ("train", "eval", "timing"):
        for tag, points in events.scalars(run / mode).items():
            assert history.get(mode, tag) == [(step, pytest.approx(value)) for step, value in points]


def test_redone_steps_and_a_cut_record_are_left_out(tmp_path):
    write_curve(tmp_path, "a", [(1, 1.0), (2, 2.0), (3, 3.0), (4, 4.0)])
    write_curve(tmp_path, "b", [(3, 30.0), (4, 40.0)], start_step=3)
    last = max((tmp_path / "train").iterdir())
    last.write_bytes(last.read_bytes()[:-3])
    history = traxel.load_history(tmp_path)
    assert (history.get("train", "a"), history.get("train", "b")) == ([(1, 1), (2, 2)], [(3, 30)])


def test_csv_with_smoothing_and_hostile_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_curve(tmp_path / "=1+1", '@é,"x"', [(1, -4.0), (2, 2.0), (3, 10.5)])
    traxel.plot_runs("=1+1", "out/curves.csv", tags="*", smoothing=0.5)
    expected = [
        ["'=1+1", "train", '\'@é,"x"', step, value] for step, value in [("1", "-4.0"), ("2", "0.0"), ("3", "6.0")]
    ]
    assert rows_of(tmp_path / "out/curves.csv") == [["run", "mode", "tag", "step", "value"], *expected]


def test_the_default_curves_and_a_folders_own(run, tmp_path):
    traxel.plot_runs([run], tmp_path / "a.csv")
    curves = {("train", "metrics/loss"), ("eval", "metrics/loss"), ("eval", "metrics/accuracy")}
    assert {(mode, tag) for _, mode, tag, *_ in rows_of(tmp_path / "a.csv")[1:]} == curves
    traxel.plot_runs([run], tmp_path / "a.csv", ["eval/metrics/loss"], overwrite=True)
    assert [row[3] for row in rows_of(tmp_path / "a.csv")[1:]] == ["5", "10", "15", "20"]


def test_pictures_show_names_as_they_are(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_curve(tmp_path / "_$lr^$", "metrics/loss", [(1, 1.0), (2, float("nan"))])
    for name in ("a.svg", "a.png"):
        traxel.plot_runs([Path(os.path.relpath(run)), "_$lr^$"], name)
    texts = {element.text for element in ElementTree.parse("a.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert {"_$lr^$", os.path.relpath(run), "loss (train)", "accuracy (eval)"} <= texts
    with Image.open("a.png") as picture:
        assert (31, 119, 180) in {colour for _, colour in picture.convert("RGB").getcolors(1 << 20)}


def test_an_svg_is_well_formed_whatever_the_names_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_curve(tmp_path / "run\ufffe", "a\x01\x1b<&", [(1, 1.0), (2, 2.0)])
    traxel.plot_runs("run\ufffe", tmp_path / "a.svg", "*")
    texts = {element.text for element in ElementTree.parse(tmp_path / "a.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert {r"a\x01\x1b<& (train)", r"run\ufffe"} <= texts


def test_an_earlier_plot_is_replaced_only_on_request(run, tmp_path):
    (tmp_path / "a.csv").write_text("earlier")
    with pytest.raises(UsageError, match="overwrite=True"):
        traxel.plot_runs(run, tmp_path / "a.csv")
    assert files_of(tmp_path) == {"a.csv": b"earlier"}
    traxel.plot_runs(run, tmp_path / "a.csv", overwrite=True)
    assert rows_of(tmp_path / "a.csv")[0][0] == "run"


def test_no_run_is_missing_from_a_plot(run, tmp_path):
    write_curve(tmp_path / "other", "entropy", [(1, 1.0)])
    with pytest.raises(UsageError, match="other has none of these curves"):
        traxel.plot_runs([run, tmp_path / "other"], tmp_path / "a.csv")
    assert not (tmp_path / "a.csv").exists()


GROUP = {"first_seed": 0, "n_seeds": 1, "sweeps": [], "members": {"": ["seed_0"]}}


@pytest.mark.parametrize(
    "manifest",
    [
        *(json.dumps(GROUP | {"members": {"": [name]}}) for name in ("../run", "../seed_0", "/seed_0", "a/../..", 3)),
        *(json.dumps(GROUP | entry) for entry in ({"members": []}, {"members": {}}, {"sweeps": "a"}, {"n_seeds": "1"})),
        "[]",
        pytest.param("[" * 100_000, id="deep"),
        pytest.param(json.dumps(GROUP) + " " * (5 << 20), id="large"),
    ],
)
def test_a_manifest_that_is_malformed_or_leads_outside_is_refused(tmp_path, manifest):
    for folder in ("run", "seed_0", "group/seed_0"):
        write_curve(tmp_path / folder, "metrics/loss", [(1, 1.0)])
    (tmp_path / "group/group.json").write_text(manifest)
    for read in (lambda group: traxel.plot_runs(group, tmp_path / "a.csv"), traxel.inspect_run, traxel.load_history):
        with pytest.raises(UsageError, match=r"group\.json is damaged"):
            read(tmp_path / "group")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"to": "a.jpeg"}, r"must end in \.png"),
        ({"tags": ["metrics/los"]}, "Did you mean 'metrics/loss'"),
        ({"smoothing": 1}, "smoothing must be"),
        ({"runs": ["nowhere"]}, "does not exist"),
    ],
)
def test_bad_plots(run, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        traxel.plot_runs(**{"runs": [run], "to": "a.png"} | settings)
    assert list(tmp_path.iterdir()) == []
