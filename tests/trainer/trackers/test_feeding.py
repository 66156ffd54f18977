"""When a tracker is fed, with what, and what it may cost the run."""

import gc
import json
import shutil
import threading
import types

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata
from tensorboard.util.tensor_util import make_tensor_proto

import traxel
from tests.support.events import wait_for
from tests.support.runs import files_of, record_of, run_python
from tests.support.subclasses import Shrinking
from tests.support.worlds import small_simple
from tests.trainer.trackers.reading import in_tensorboard, read_lines
from traxel import UsageError, jaxboard, trainer
from traxel.jaxboard.records import framed
from traxel.trainer.distributed import hosts

SIZES = [(2, 16), (4, 4), (6, 1), (8, 0.25)]


class Recorder(trainer.Tracker):
    """A user's own, which cannot say what it holds. `before` is called with the name of each method."""

    def __init__(self, before=lambda method: None, timeout_seconds=60):
        super().__init__(timeout_seconds)
        self.runs, self.before = {}, before

    def open(self, run):
        self.before("open")
        self.run = self.runs.setdefault(run.id, types.SimpleNamespace(points=[], endings=[], **run._asdict()))

    def log(self, points):
        self.before("log")
        self.run.points += points

    def close(self, status):
        self.before("close")
        self.run.endings.append(status)

    def curves(self, name="eval/size"):
        return [[(x.step, x.value) for x in run.points if x.name == name] for run in list(self.runs.values())]


def train(folder, steps, *trackers, **settings):
    with Shrinking(folder, trackers=trackers, **settings) as run:
        run.run_until(steps)


def warnings(messages):
    return [each.getMessage() for each in messages.records if each.levelname == "WARNING"]


def test_a_point_waits_for_its_checkpoint(tmp_path):
    tracker = Recorder()
    with Shrinking(tmp_path, trackers=[tracker], save_every_seconds=None) as run:
        run.writer("eval").scalar("early", 1, 3)
        for _ in range(3):
            run.train_epoch()
        wait_for(lambda: tracker.curves() == [SIZES[:1]])
        assert (record_of(tmp_path)["step"], tracker.curves("eval/early")) == (2, [[]])
        run.save()
        wait_for(lambda: tracker.curves() == [SIZES[:3]])
    assert tracker.curves("eval/early") == [[(3, 1)]]


def test_a_file_that_is_rewritten_after_it_was_read_loses_no_point(tmp_path):
    tracker = Recorder()
    with Shrinking(tmp_path, trackers=[tracker], save_every_seconds=None) as run:
        run.run(2)
        writer = run.writer("mine")
        writer.hparams({"note": "first"})
        writer.scalar("x", 1, 2)
        writer.scalar("x", 2, 4)
        run.save()
        wait_for(lambda: tracker.curves("mine/x") == [[(2, 1)]])
        writer.hparams({"note": "second"})
        run.run(2)
    assert tracker.curves("mine/x") == [[(2, 1), (4, 2)]]


@pytest.mark.parametrize("method", ["open", "log"])
def test_a_tracker_that_fails_costs_one_warning_and_catches_up(tmp_path, messages, method):
    refused, is_down = [], True

    def fail(called):
        if is_down and called == method:
            refused.append(called)
            raise SystemExit("It is down.")

    tracker, other = Recorder(fail), trainer.JSONLines()
    with Shrinking(tmp_path, trackers=[tracker, other]) as run:
        for _ in range(3):
            n_refused = len(refused)
            run.run(2)
            wait_for(lambda: len(refused) > n_refused)  # noqa: B023
        wait_for(lambda: '"step": 6' in (tmp_path / "metrics.jsonl").read_text())
        is_down = False
        run.run(2)
    assert tracker.curves() == [SIZES]
    (warning,) = warnings(messages)
    assert warning.startswith("Recorder() has failed (SystemExit: It is down)")


def test_a_tracker_that_hangs_holds_up_nothing_and_the_finished_run_catches_up(tmp_path, messages):
    hangs, is_released = threading.Event(), threading.Event()
    tracker = Recorder(lambda method: method == "open" and (hangs.set(), is_released.wait()), timeout_seconds=1e-6)
    with Shrinking(tmp_path, trackers=[tracker]) as run:
        run.run(2)
        assert hangs.wait(60)
        run.run_until(8)
    assert [("has not answered" in each, "has not caught up" in each) for each in warnings(messages)] == [
        (True, False),
        (False, True),
    ]
    left = files_of(tmp_path)
    is_released.set()
    wait_for(lambda: "traxel-Recorder" not in [thread.name for thread in threading.enumerate()])
    assert (files_of(tmp_path), tracker.curves()) == (left, [[]])
    tracker.timeout_seconds = 60
    train(tmp_path, 8, tracker)
    assert tracker.curves() == [SIZES]
    tracker.before = pytest.fail
    train(tmp_path, 8, tracker)
    assert len(warnings(messages)) == 2


NEVER_CLOSED = """
import sys, threading
from tests.support.subclasses import Shrinking
from traxel import trainer

class Hanging(trainer.Tracker):
    def open(self, run): threading.Event().wait()
    def log(self, points): pass

class Slow(trainer.JSONLines):
    def open(self, run):
        threading.main_thread().join()
        super().open(run)

run = Shrinking(sys.argv[1], trackers=[Hanging(0.1), Slow()])
run.run(8)
print(sorted({"mlflow", "wandb"} & sys.modules.keys()))
"""


@pytest.mark.slow
def test_a_program_that_never_closes_its_trainer_sends_everything_and_exits_though_a_tracker_hangs(tmp_path):
    assert run_python(NEVER_CLOSED, tmp_path) == "[]"
    assert read_lines(tmp_path).curves["eval/size"] == SIZES


def test_a_trainer_that_is_dropped_frees_its_folder(tmp_path):
    tracker = Recorder()
    Shrinking(tmp_path, trackers=[tracker]).run(2)
    gc.collect()
    train(tmp_path, 4, tracker)
    assert tracker.curves() == [SIZES[:2]]


def test_lines_are_not_repeated_after_a_kill_between_sending_and_noting(tmp_path):
    train(tmp_path, 2, trainer.JSONLines())
    noted = files_of(tmp_path / "trackers")
    train(tmp_path, 6, trainer.JSONLines())
    for name, data in noted.items():
        (tmp_path / "trackers" / name).write_bytes(data)
    (tmp_path / "metrics.jsonl").write_bytes((tmp_path / "metrics.jsonl").read_bytes()[:-9])
    train(tmp_path, 8, trainer.JSONLines())
    assert read_lines(tmp_path).curves == in_tensorboard(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text().count('"settings"') == 1


def test_a_tracker_that_has_lost_points_gets_them_again_and_anothers_file_is_left_alone(tmp_path, messages):
    train(tmp_path, 2, trainer.JSONLines())
    (tmp_path / "metrics.jsonl").write_text('{"mine": 1}')
    train(tmp_path, 4, trainer.JSONLines())
    assert "Move the file away" in warnings(messages)[0]
    assert (tmp_path / "metrics.jsonl").read_text() == '{"mine": 1}'
    (tmp_path / "metrics.jsonl").unlink()
    train(tmp_path, 4, trainer.JSONLines())
    assert read_lines(tmp_path).curves == in_tensorboard(tmp_path)


def test_steps_that_are_trained_again_after_damage_are_not_sent_again(tmp_path, messages):
    tracker = Recorder()
    train(tmp_path, 6, tracker)
    for record in (tmp_path / "model.pkl", tmp_path / "checkpoints/6/model.pkl"):
        record.write_bytes(record.read_bytes()[:100])
    train(tmp_path, 8, tracker)
    assert tracker.curves() == [SIZES]
    assert sum("cannot take a point back" in each for each in warnings(messages)) == 1


def test_a_tracker_that_is_added_gets_the_whole_past_and_is_no_change(tmp_path):
    tracker = Recorder()
    train(tmp_path, 4)
    train(tmp_path, 4, tracker)
    assert tracker.curves() == [SIZES[:2]]
    train(tmp_path, 6)
    train(tmp_path, 8, tracker)
    assert (tracker.curves(), record_of(tmp_path)["changes"]) == ([SIZES], [])


def test_a_moved_folder_is_the_same_tracked_run_and_a_copy_a_branch_or_a_reset_is_another(tmp_path):
    tracker = Recorder()
    train(tmp_path / "first", 2, tracker)
    (tmp_path / "first").rename(tmp_path / "moved")
    train(tmp_path / "moved", 4, tracker)
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    train(tmp_path / "copy", 6, tracker)
    with Shrinking(tmp_path / "branch", trackers=[tracker], resume_from=tmp_path / "copy") as run:
        run.run_until(8)
        run.reset(tmp_path / "other")
        run.run(2)
    assert tracker.curves() == [SIZES[:2], SIZES[:3], SIZES, SIZES[:1]]
    assert [run.name for run in tracker.runs.values()] == ["first", "copy", "branch", "other"]


def test_the_members_of_a_group_are_named_after_it(tmp_path):
    tracker = Recorder()

    def make(**settings):
        return Shrinking(trackers=[tracker], **settings)

    for steps in (2, 4):
        traxel.train_group(make, tmp_path / "g", steps, n_seeds=2, sweep={"factor": [0.5]}, random_seed=0)
    assert [(run.name, run.group) for run in tracker.runs.values()] == [(f"g/factor=0.5/seed_{n}", "g") for n in (0, 1)]
    assert tracker.curves() == [SIZES[:2]] * 2


def test_a_tracker_hears_how_each_start_ended_and_nothing_of_a_refused_one(tmp_path):
    tracker = Recorder()
    for error in (KeyboardInterrupt, ZeroDivisionError):
        with pytest.raises(error), Shrinking(tmp_path / "run", trackers=[tracker]) as run:  # noqa: PT012
            run.run(2)
            raise error
    before = files_of(tmp_path)
    with pytest.raises(UsageError, match="is finished"):
        train(tmp_path / "run", 4, tracker, factor=0.1)
    with pytest.raises(UsageError, match="is finished"):
        train(tmp_path / "branch", 4, tracker, factor=0.1, resume_from=tmp_path / "run")
    assert files_of(tmp_path) == before
    train(tmp_path / "run", 4, tracker)
    assert [run.endings for run in tracker.runs.values()] == [["killed", "failed", "finished"]]


def test_a_run_at_a_url_is_tracked_and_so_is_its_copy(tmp_path):
    url, tracker = f"memory://{tmp_path.name}/", Recorder()
    with pytest.raises(UsageError, match="Give it a local folder"):
        train(url + "run", 2, trainer.JSONLines())
    with Shrinking(url + "run", trackers=[tracker]) as run:
        run.run(2)
    system, root = run.output_dir.fs, run.output_dir.parent.path
    system.mv(f"{root}/run", f"{root}/moved", recursive=True)
    train(url + "moved", 4, tracker)
    system.copy(f"{root}/moved", f"{root}/copy", recursive=True)
    train(url + "copy", 6, tracker)
    assert tracker.curves() == [SIZES[:2], SIZES[:3]]


@pytest.mark.slow
@pytest.mark.slow
def test_a_phases_curves_go_by_its_own_counter(tmp_path):
    tracker = Recorder()
    with small_simple(output_dir=tmp_path, trackers=[tracker, trainer.JSONLines()], histograms_every_n=1) as simple:
        simple.run(32)
    assert read_lines(tmp_path).curves == in_tensorboard(tmp_path)
    (run,) = tracker.runs.values()
    assert max(x.step for x in run.points if x.phase == "world_model") == simple.phase_steps["world_model"] > 32
    assert max(x.step for x in run.points if x.phase is None) == 32


def test_only_the_chief_feeds(tmp_path, monkeypatch):
    tracker = Recorder()
    train(tmp_path, 2)
    monkeypatch.setattr(hosts, "is_chief", lambda: False)
    train(tmp_path, 4, tracker)
    assert tracker.runs == {}


def test_summaries_of_other_plugins_are_converted_or_named_and_so_is_what_is_left_out(tmp_path, messages):
    def value(tag, plugin, content):
        metadata = SummaryMetadata(plugin_data={"plugin_name": plugin}, summary_description="About it.")
        return {"tag": tag, "tensor": make_tensor_proto(content), "metadata": metadata if plugin else None}

    tracker = Recorder()
    train(tmp_path, 2)
    first = [
        {"tag": "plain", "simple_value": 1},
        value("number", "scalars", 2.0),
        value("spread", "histograms", np.array([[0, 1, 5], [1, 3, 7.0]])),
        value("table", "text", [["a", "b"], ["c", "d"]]),
        value("layout", "custom_scalars", "bytes"),
        value("precision", "pr_curves", np.zeros((6, 3))),
    ]
    records = [framed(Event(step=1, summary={"value": first})), framed(Event(step=1))[:-1] + b"?"]
    records.append(framed(Event(step=2, summary={"value": [value("number", "", 3.0)]})))
    with next((tmp_path / "eval").iterdir()).open("ab") as file:
        file.write(b"".join(records) + records[0][:20])
    with jaxboard.SummaryWriter(tmp_path / "mine") as own:
        own.scalar("own", 1, 1)
    with Shrinking(tmp_path, trackers=[tracker]) as run:
        run.writer("eval").scalar("future", 1, 9)
    (tracked,) = tracker.runs.values()
    assert {(x.name, x.step): x.value for x in tracked.points if x.name.startswith(("eval", "mine"))} == {
        ("eval/plain", 1): 1,
        ("eval/number", 1): 2,
        ("eval/number", 2): 3,
        ("eval/spread", 1): {"edges": [0, 1, 3], "counts": [5, 7]},
        ("eval/table", 1): "a | b\nc | d",
        ("eval/size", 2): 16,
    }
    unsupported, ahead = warnings(messages)
    assert ("of eval/precision. " in unsupported, "of eval/future. " in ahead) == (True, True)


def test_what_a_received_folder_says_of_trackers_cannot_lead_out_of_it(tmp_path):
    with Shrinking(tmp_path / "run", trackers=[trainer.JSONLines()]) as run:
        run.run(2)
    (path,) = (tmp_path / "run/trackers").glob("jsonlines-*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"names": [["eval", "x", "image", "../../out"]]}))
    with Shrinking(tmp_path / "run", trackers=[trainer.JSONLines()]) as run:
        run.log_summary({"x": np.zeros((2, 2))}, "eval")
    assert [str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*.png")] == ["run/media/eval/x/2.png"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output_dir": None}, "need an output_dir"),
        ({"should_save_checkpoints": False}, "need should_save_checkpoints=True"),
        ({"should_write_summaries": False}, "need should_write_summaries=True"),
        ({"trackers": [trainer.JSONLines]}, r"In gin: \[@JSONLines\(\)\]"),
        ({"trackers": ["http://ann:hunter2@127.0.0.1"]}, "holds 'http://<hidden>@"),
        ({"trackers": [trainer.JSONLines(), trainer.JSONLines()]}, "twice"),
    ],
)
def test_what_cannot_be_tracked_is_refused_before_a_folder_is_made(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        Shrinking(**{"output_dir": tmp_path / "run", "trackers": [trainer.JSONLines()]} | settings)
    assert list(tmp_path.iterdir()) == []


def test_a_new_run_does_not_take_over_an_old_ones_tracked_run(tmp_path):
    train(tmp_path / "old", 2, Recorder())
    shutil.copytree(tmp_path / "old/trackers", tmp_path / "new/trackers")
    with pytest.raises(UsageError, match="sent to its trackers"):
        train(tmp_path / "new", 2)
