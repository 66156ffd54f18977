import functools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.support.envs import Counter, Faulty
from tests.support.events import wait_for
from tests.support.runs import assert_identical, is_alive, python_environment, small_ppo
from traxel import RunError, UsageError
from traxel.rl.envs.registry import EnvSettings, open_env


def reporting_pids(folder, make_env):
    def make():
        (folder / str(os.getpid())).write_text(str("jax" in sys.modules))
        return make_env()

    return make


def worker_pids(folder):
    return [int(path.name) for path in folder.iterdir() if int(path.name) != os.getpid()]


@pytest.mark.smoke
def test_workers_change_no_result():
    states = []
    for n_workers in (0, 2):
        with small_ppo(env_backend="gymnasium", n_envs=3, n_interactions_per_epoch=48, n_workers=n_workers) as trainer:
            trainer.run(192)
            states.append(trainer.state)
    assert_identical(*states)


def test_workers_import_no_jax_and_end_with_their_trainer(tmp_path):
    with small_ppo(reporting_pids(tmp_path, Counter), n_workers=2):
        pids = worker_pids(tmp_path)
        assert [((tmp_path / str(pid)).read_text(), is_alive(pid)) for pid in pids] == [("False", True)] * 2
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "ZeroDivisionError: the simulator broke"),
        ("exit", "died with status 7"),
        ("hang", "no answer in 2 seconds"),
    ],
)
def test_a_failing_worker_gives_an_error_and_none_is_left(tmp_path, fault, message):
    factory = reporting_pids(tmp_path, functools.partial(Faulty, fault, at=2))
    envs = open_env(factory, EnvSettings(n_envs=2, n_workers=2, worker_timeout_seconds=2))
    everywhere, zeros = np.ones(2, bool), np.zeros(2, int)
    envs.reset(everywhere, zeros)
    envs.step(zeros)
    with pytest.raises(RunError, match=f"(?s)Environment worker 0 .*{message}"):
        envs.step(zeros)
    assert [is_alive(pid) for pid in worker_pids(tmp_path)] == [False, False]
    assert envs.reset(everywhere, zeros).shape == (2, 2)
    envs.close()


def test_a_hung_worker_does_not_outlive_a_killed_trainer():
    code = """
import ctypes, os
from tests.support.envs import Counter
from tests.support.runs import small_ppo

class Stuck(Counter):
    def reset(self, **options):
        print(os.getpid(), flush=True)
        ctypes.PyDLL(None).sleep(100)  # It holds the GIL.

small_ppo(Stuck, n_workers=1)
"""
    with subprocess.Popen([sys.executable, "-c", code], env=python_environment(), stdout=subprocess.PIPE) as trainer:
        worker = int(trainer.stdout.readline())
        assert worker != trainer.pid
        trainer.send_signal(signal.SIGKILL)
    assert wait_for(lambda: not is_alive(worker))


def test_a_factory_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent to workers"):
        small_ppo(lambda: lock and Counter(), n_workers=1)
