"""Runs that are killed, and servers that are."""

import contextlib
import os
import signal
import subprocess
import sys
import urllib.request

import pytest

from tests.support.events import wait_for
from tests.support.runs import assert_same_run, files_of, free_port, python_environment, small_ppo
from tests.trainer.trackers.reading import InMLflow, in_tensorboard
from traxel import trainer

pytestmark = pytest.mark.slow

KILLED = """
import os, signal, sys, threading
from tests.support.runs import small_ppo
from traxel import trainer
from traxel.trainer.trackers.progress import Progress

folder, uri, experiment, moment = sys.argv[1:]
saved_step = {"before_noting": 64, "after_noting": 128}[moment]
is_ahead, save = threading.Event(), Progress.save

def save_and_die(progress, storage):
    is_time = saved_step in progress.steps.values()
    if not (is_time and moment == "before_noting"):
        save(progress, storage)
    if is_time:
        is_ahead.wait()
        os.kill(os.getpid(), signal.SIGKILL)

class Ahead(trainer.Monitor):
    def on_progress(self, ppo):
        if ppo.step == saved_step + 48:
            is_ahead.set()
            threading.Event().wait(300)

Progress.save = save_and_die
trackers = [trainer.MLflow(uri, experiment)]
small_ppo(output_dir=folder, trackers=trackers, monitor=Ahead(), save_every_n=4, save_every_seconds=None).run_until(192)
"""


def test_a_run_that_is_killed_twice_is_one_run_with_the_points_of_its_event_files(in_mlflow, tmp_path):
    run = tmp_path / "run"
    for moment, saved_step in ("before_noting", 64), ("after_noting", 128):
        command = [sys.executable, "-c", KILLED, run, in_mlflow.uri, in_mlflow.experiment, moment]
        assert subprocess.run(command, env=python_environment()).returncode == -signal.SIGKILL
        (tracked,) = in_mlflow.runs()
        assert tracked.curves["timing/epoch"][-1][0] == saved_step < in_tensorboard(run)["timing/epoch"][-1][0]
    tracker = in_mlflow.tracker(run_name="mine", tags={"team": "rl"})
    with small_ppo(output_dir=run, trackers=[tracker], gamma=0.5) as ppo:
        ppo.run_until(192)
    (tracked,), (stored,) = in_mlflow.runs(), in_mlflow.stored()
    assert tracked.curves == in_tensorboard(run)
    assert [step for step, _ in tracked.curves["train/entropy"]] == list(range(16, 193, 16))
    assert (stored.info.status, stored.info.run_name, stored.data.tags["team"]) == ("FINISHED", "mine", "rl")
    assert (stored.data.params["gamma"], stored.data.tags["traxel.changed.gamma"]) == ("0.99", "0.5")


@contextlib.contextmanager
def mlflow_server(uri, port):
    command = [sys.executable, "-m", "mlflow", "server", f"--backend-store-uri={uri}", "--workers=1"]
    environment = python_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    server = subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], env=environment, start_new_session=True)

    def is_up():
        with contextlib.suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/health").read()

    try:
        wait_for(is_up, 180)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_server_that_stops_changes_nothing_and_the_finished_run_catches_up(
    in_mlflow, tmp_path, monkeypatch, messages
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # Or else the test would sit out the tracker's timeout.
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    run, port = tmp_path / "run", free_port()
    served = InMLflow(f"http://ann:hunter2@127.0.0.1:{port}", in_mlflow.experiment)
    assert in_mlflow.runs() == []

    class StopsServer(trainer.Monitor):
        def on_progress(self, ppo):
            if ppo.step == 64:
                wait_for(lambda: any(each.data.metrics for each in served.stored()))
                server.close()

    with contextlib.ExitStack() as server:
        server.enter_context(mlflow_server(in_mlflow.uri, port))
        with small_ppo(output_dir=run, trackers=[served.tracker()], monitor=StopsServer(), save_every_n=2) as ppo:
            ppo.run_until(160)
    with small_ppo(output_dir=tmp_path / "plain", save_every_n=2) as plain:
        plain.run_until(160)
    assert_same_run(run, tmp_path / "plain")
    assert "The next start of the run sends the rest" in messages.text
    assert in_mlflow.runs()[0].curves["train/entropy"][-1][0] <= 64

    with mlflow_server(in_mlflow.uri, port), small_ppo(output_dir=run, trackers=[served.tracker()]) as ppo:
        ppo.run_until(160)
    (tracked,) = in_mlflow.runs()
    assert (tracked.curves, in_mlflow.stored()[0].info.status) == (in_tensorboard(run), "FINISHED")
    assert not any(b"hunter2" in data for data in [messages.text.encode(), *files_of(tmp_path).values()])
