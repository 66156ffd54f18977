"""Sends the job script the signals that Slurm would. `scontrol` is a stand-in that notes what it is asked."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import REPOSITORY, python_environment, record_of

CONFIG = """
import pausing
train.trainer_class = @Pausing
train.steps = 8
train.random_seed = 0
"""
PAUSING = """
import os, time
import gin
from tests.support.bowl import Bowl

@gin.configurable
class Pausing(Bowl):
    def train_step(self, key, clock):
        with open("steps", "a") as file:
            print(self.output_dir, self.step, file=file)
        if self.step >= 3 and os.environ["SLURM_RESTART_COUNT"] == "0":
            print("paused", flush=True)
            time.sleep(1)
        return super().train_step(key, clock)
"""
SLOW_TO_SAVE = """
import signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
time.sleep(0.2)
print("paused", flush=True)
signal.sigwait([signal.SIGTERM])
print("saving", flush=True)
sys.exit(9 if signal.sigtimedwait([signal.SIGTERM], 0.5) else int(sys.argv[1]))
"""


@pytest.fixture
def start(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> requests')
    scontrol.chmod(0o755)
    (tmp_path / "requests").touch()
    jobs = []

    def start(*command, **variables):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"} | variables
        options = {"cwd": tmp_path, "env": python_environment(**variables), "stdout": subprocess.PIPE, "text": True}
        script = [REPOSITORY / "examples/slurm.sh", sys.executable, *command]
        jobs.append(subprocess.Popen(script, start_new_session=True, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        with job, contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def wait_for(job, line):
    assert f"{line}\n" in job.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "steps"),
    [
        (["train"], [8]),
        (["train", "--n_seeds=2"], [8, 8]),
        (["tune", "--search=Pausing.x=[0, 1]", "--n_seeds=1", "--n_final_seeds=1"], [2, 8, 8]),
    ],
)
def test_a_warned_job_saves_requeues_and_goes_on(start, tmp_path, command, steps):
    (tmp_path / "my job.gin").write_text(CONFIG)
    (tmp_path / "pausing.py").write_text(PAUSING)
    command = ["-m", "traxel", *command, "--config_file=my job.gin", "--output_dir=run"]
    wait_for(job := start(*command, SLURM_RESTART_COUNT="0"), "paused")
    job.send_signal(signal.SIGUSR1)
    assert (job.wait(), (tmp_path / "requests").read_text()) == (0, "requeue 7\n")
    assert len((tmp_path / "steps").read_text().splitlines()) < sum(steps)
    assert (start(*command, SLURM_RESTART_COUNT="1").wait(), (tmp_path / "requests").read_text()) == (0, "requeue 7\n")
    taken = [line.split() for line in (tmp_path / "steps").read_text().splitlines()]
    assert len(taken) == sum(steps)
    assert sorted(record_of(tmp_path / Path(run))["step"] for run in dict(taken)) == steps


ARRAY = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}


@pytest.mark.parametrize(
    ("status", "variables", "expected"),
    [(143, ARRAY, (0, "requeue 7_3\n")), (0, {}, (0, "")), (1, {}, (1, ""))],
    ids=["stopped", "finished", "failed"],
)
def test_only_a_stopped_command_is_requeued_and_it_gets_one_signal(start, tmp_path, status, variables, expected):
    wait_for(job := start("-c", SLOW_TO_SAVE, str(status), **variables), "paused")
    job.send_signal(signal.SIGUSR1)
    wait_for(job, "saving")
    job.send_signal(signal.SIGUSR1)
    assert (job.wait(), (tmp_path / "requests").read_text()) == expected


def test_a_cancelled_job_waits_for_the_save_and_stays_ended(start, tmp_path):
    wait_for(job := start("-c", SLOW_TO_SAVE, "143"), "paused")
    os.killpg(job.pid, signal.SIGTERM)
    assert (job.wait(), (tmp_path / "requests").read_text()) == (143, "")
