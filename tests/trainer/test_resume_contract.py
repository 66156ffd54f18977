"""However a run is stopped, it ends bit for bit like one that never was."""

import importlib.util
import logging
import re
import signal
import subprocess
import sys

import pytest

from tests.support import events
from tests.support.resumable import CASES, N_STEPS, SAVING
from tests.support.runs import assert_identical, assert_same_run, python_environment, record_of
from tests.support.worlds import CutError
from traxel.trainer import Monitor

NEEDS = {"ppo-hopper": "mujoco", "ppo-lunarlander": "Box2D", "ppo-bipedalwalker": "Box2D", "dqn-atari": "ale_py"}
QUICK = ("loop", "dqn-compiled", "ppo-host")
SMOKE = ("dqn-compiled",)
# One of each kind of program, since optimizing takes long.
OPTIMIZED = (*QUICK, "ppo-compiled", "ppo-memory", "sac", "simple")
# A signal takes one path in all trainers, but for workers and for phases.
ALSO_TERMINATED = (*QUICK, "ppo-workers", "simple")
# A new process compiles again. So the others fail in place of the second kill, and go back by `reset`.
KILLED_TWICE = (*ALSO_TERMINATED, "gan", "ppo-curriculum", "ppo-memory", "ppo-together")
# Kills before those, each at a step of a phase.
IN_PHASES = {"dqn-imagined": {"imagined": 64}, "mbpo": {"world_model": 3, "simulated": 200}}
# A kill in mid-save may be reported from here. Any other warning would be a claim that the resume is not exact.
RECOVERY = "traxel.trainer.checkpoints"


class FailsOnce(Monitor):
    def __init__(self, step):
        self.step = step

    def on_progress(self, trainer):
        if trainer.step == self.step:
            self.step = None
            raise CutError


def marks_for(case):
    is_missing = case in NEEDS and not importlib.util.find_spec(NEEDS[case])
    marks = [pytest.mark.smoke] * (case in SMOKE) + [pytest.mark.slow] * (case not in QUICK)
    marks += [pytest.mark.optimized] * (case in OPTIMIZED)
    return [*marks, pytest.mark.skipif(is_missing, reason="no extra")]


def run_and_signal(case, folder, step, when, *signals):
    command = [sys.executable, "-m", "tests.support.resumable", case, folder, str(step), when]
    return subprocess.run(
        [*command, *(str(int(s)) for s in signals)], env=python_environment(), capture_output=True, text=True
    )


@pytest.mark.parametrize("case", [pytest.param(case, marks=marks_for(case)) for case in CASES])
def test_a_run_that_was_killed_and_terminated_ends_the_same(case, tmp_path, caplog):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    for phase, step in IN_PHASES.get(case, {}).items():
        assert run_and_signal(case, broken, step, phase, signal.SIGKILL).returncode == -signal.SIGKILL
    assert run_and_signal(case, broken, 80, "saving", signal.SIGKILL).returncode == -signal.SIGKILL
    assert 0 < record_of(broken)["step"] < 96

    if case in ALSO_TERMINATED:
        terminated = run_and_signal(case, broken, 112, "training", signal.SIGTERM)
        stopped_at = record_of(broken)["step"]
        assert (terminated.returncode, 112 <= stopped_at <= 128) == (143, True)
        (warning,) = re.findall(rf"^WARNING:(?!{RECOVERY})traxel.*", terminated.stderr, re.MULTILINE)
        assert str(stopped_at) in warning

    if case in KILLED_TWICE:
        assert run_and_signal(case, broken, 176, "training", signal.SIGKILL).returncode == -signal.SIGKILL
    failing = FailsOnce(None if case in KILLED_TWICE else 176)
    with CASES[case](broken, **SAVING, monitor=failing) as trainer:
        if failing.step:
            with pytest.raises(CutError):
                trainer.run_until(N_STEPS)
            trainer.reset()
        assert 96 <= trainer.step <= 176
        trainer.run_until(N_STEPS)
        trainer.reset(unbroken)
        trainer.run_until(N_STEPS)
    warnings = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert [record.message for record in warnings if not record.name.startswith(RECOVERY)] == []
    assert_same_run(broken, unbroken)
    for label in record_of(unbroken)["best_checkpoints"]:
        assert_same_run(broken / "checkpoints" / label, unbroken / "checkpoints" / label)
    for step in ("96", "192"):
        assert_identical(*(record_of(run / "snapshots" / step)["weights"] for run in (broken, unbroken)))
    assert events.curves(broken) == events.curves(unbroken) != {}


@pytest.mark.parametrize(("n_signals", "saved_step"), [(1, 31), (2, 20)])
def test_ctrl_c_saves_and_a_second_does_not_wait(tmp_path, n_signals, saved_step):
    assert run_and_signal("loop", tmp_path, 30, "training", *[signal.SIGINT] * n_signals).returncode == -signal.SIGINT
    assert record_of(tmp_path)["step"] == saved_step


@pytest.mark.parametrize("load_fast", [True, False], ids=["rust", "python"])
@pytest.mark.slow
def test_a_real_tensorboard_shows_each_step_once_after_a_kill(tmp_path, load_fast):
    assert run_and_signal("loop", tmp_path / "run", 143, "training", signal.SIGKILL).returncode == -signal.SIGKILL
    (tmp_path / "run" / "model.pkl").write_bytes(b"")
    kept = (tmp_path / "run").glob("checkpoints/[0-9]*/model.pkl")  # The kill may leave a folder half pruned.
    later = sorted(kept, key=lambda path: int(path.parent.name))[1:]
    for record in [*later, tmp_path / "run/checkpoints/lowest/model.pkl"]:
        record.write_bytes(b"")
    with CASES["loop"](tmp_path / "run") as loop:
        assert loop.step <= 120  # So the event files hold steps that are now done again.
        loop.run_until(N_STEPS)
    with events.tensorboard(tmp_path, load_fast) as ask:

        def steps_once_loaded(run):
            if "metrics/loss" in ask("plugin/scalars/tags").get(run, {}):
                steps = [step for _, step, _ in ask("plugin/scalars/scalars", run=run, tag="metrics/loss")]
                return N_STEPS in steps and steps
            return None

        for run in ("run/train", "run/eval"):
            assert events.wait_for(lambda run=run: steps_once_loaded(run)) == [*range(20, N_STEPS, 20), N_STEPS]
