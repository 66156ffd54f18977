"""`start_step` takes what earlier writers logged from there on out of the files, and keeps it beside them."""

import itertools
import os
import shutil

import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog, SourceMetadata
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.support import events, real_folders
from traxel.jaxboard import SummaryWriter

ALIVE = [("rare", 2, 1), *(("x", step, 1) for step in range(1, 5))]
DEAD = [("late", 7, 1), ("rare", 6, 1), *(("x", step, 1) for step in range(5, 9))]


def write_dead_run(folder):
    for steps in (range(1, 7), range(7, 9)):
        with SummaryWriter(folder) as writer:
            for tag, step, value in sorted(ALIVE + DEAD, key=lambda point: point[1]):
                if step in steps:
                    writer.scalar(tag, value, step)


def write_by_hand(path, *listed):
    with path.open("wb") as file:
        for event in listed:
            RecordWriter(file).write(event.SerializeToString())


def point(step, value):
    return Event(step=step, summary=Summary(value=[Summary.Value(tag="x", simple_value=value)]))


@pytest.mark.parametrize("scheme", ["", real_folders.SCHEME])
def test_dead_points_leave_the_event_files_and_are_kept(tmp_path, scheme):
    write_dead_run(tmp_path)
    with SummaryWriter(f"{scheme}{tmp_path}", start_step=5) as writer:
        writer.scalar("x", 2, step=8)
    assert sorted(events.stored(tmp_path)) == [*ALIVE, ("x", 8, 2)]
    assert sorted(events.stored(tmp_path, "abandoned.*")) == DEAD
    assert events.scalars(tmp_path) == {"rare": [(2, 1)], "x": [(1, 1), (2, 1), (3, 1), (4, 1), (8, 2)]}


class Killed(BaseException):
    pass


def test_a_kill_at_any_point_of_the_repair_loses_nothing(tmp_path, monkeypatch):
    write_dead_run(tmp_path / "dead")
    fsync = os.fsync
    for n_syncs in itertools.count():
        folder, counter = shutil.copytree(tmp_path / "dead", tmp_path / str(n_syncs)), itertools.count()

        def sync_or_die(descriptor, counter=counter, n_syncs=n_syncs):
            if next(counter) == n_syncs:
                raise Killed
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync_or_die)
            try:
                SummaryWriter(folder, start_step=5).close()
                break
            except Killed:
                assert set(events.stored(folder)) >= set(ALIVE)
        SummaryWriter(folder, start_step=5).close()
        assert sorted(events.stored(folder)) == ALIVE
        assert set(events.stored(folder, "abandoned.*")) >= set(DEAD)
    assert n_syncs >= 8  # Before and after each of four files.


def test_points_that_an_earlier_resume_left_in_the_files_go_too(tmp_path):
    def start(step):
        return Event(file_version="brain.Event:2"), Event(step=step, session_log=SessionLog(status=SessionLog.START))

    write_by_hand(tmp_path / "events.out.tfevents.1.a", *start(0), *(point(step, 1) for step in (1, 2, 3)))
    write_by_hand(tmp_path / "events.out.tfevents.2.a", *start(2), point(4, 2))
    SummaryWriter(tmp_path, start_step=5).close()
    assert events.stored(tmp_path) == [("x", 1, 1), ("x", 4, 2)]


def test_damage_is_set_aside_and_the_points_behind_it_show_again(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, tag in enumerate(["x", "damaged", "x", "cut off"]):
            writer.scalar(tag, 1, step)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"damaged", b"DAMAGED")[:-2])
    SummaryWriter(tmp_path, start_step=9).close()
    assert events.scalars(tmp_path) == {"x": [(0, 1), (2, 1)]}
    (kept,) = (path.read_bytes() for path in tmp_path.glob("abandoned.*"))
    assert b"DAMAGED" in kept
    assert b"cut off" in kept


def test_a_file_of_another_library_is_left_alone(tmp_path):
    version = Event(file_version="brain.Event:2", source_metadata=SourceMetadata(writer="tensorflow"))
    write_by_hand(path := tmp_path / "events.out.tfevents.1.a", version, point(7, 1))
    before = path.stat().st_ino, path.read_bytes()
    write_dead_run(tmp_path)
    SummaryWriter(tmp_path, start_step=5).close()
    assert (path.stat().st_ino, path.read_bytes()) == before
