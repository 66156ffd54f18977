"""Short, seeded versions of the benchmarks that check something. Each script fails by itself if a promise is broken."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

from tests.support.runs import REPOSITORY


def table_from(script, *flags):
    result = subprocess.run(
        [sys.executable, REPOSITORY / "benchmarks" / script, *flags], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("|")]


@pytest.mark.slow
def test_random_kills():
    assert [(row[1], row[-1]) for row in table_from("kills.py", "--n_kills=1")[2:]] == [("1", "1")]


@pytest.mark.slow
def test_random_damage():
    rows = table_from("damage.py", "--n_trials=10")[2:]
    assert ["".join(row[2:]) for row in rows] == ["20000", "20000", "20000", "00200", "02000"]


@pytest.mark.slow
def test_saving_and_growth():
    rows = table_from("overhead.py", "--scale=0.05", "--runs", "compiled")
    assert [row[0] for row in rows] == ["Run", "---", "compiled"] * 2


@pytest.mark.slow
def test_the_check_of_a_device():
    (row,) = table_from("accelerator.py", "--tasks", "cloning")[2:]
    assert (row[0], row[3]) == ("cloning", "exact")


@pytest.mark.parametrize(
    ("stage", "fault", "failed"),
    [
        ("learn", {}, []),
        ("learn", {"score": 99}, ["learns"]),
        ("learn", {"untrained": 120}, ["learns"]),
        ("stop", {"after": np.array([3.0, 4.2])}, ["agrees"]),
        ("stop", {"after": np.array([3.0, np.nan])}, ["agrees"]),
        ("reference", {"before": np.array([3.0, 4.0])}, ["agrees"]),
        ("resume", {"state": [b"b"]}, ["resumes"]),
        ("resume", {"step": 0}, ["resumes"]),
        ("stop", None, ["agrees", "resumes"]),
    ],
)
def test_what_fails_the_check_of_a_device(monkeypatch, stage, fault, failed):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    stages = {
        "learn": {"untrained": 9, "score": 150, "bar": 100},
        "reference": {"before": np.zeros(2), "after": np.array([3.0, 4.0])},
        "stop": {"after": np.array([3.0, 4.05]), "step": 8, "state": [b"a"]},
        "resume": {"step": 8, "state": [b"a"]},
    }
    stages[stage] = None if fault is None else stages[stage] | fault
    checks = importlib.import_module("accelerator").judge(**stages)
    assert [name for name, (_, passed) in checks.items() if not passed] == failed
