"""Short, seeded versions of the durability benchmarks. Each script fails by itself if a promise is broken."""

import subprocess
import sys

import pytest

from tests.support.runs import REPOSITORY

pytestmark = pytest.mark.slow


def table_from(script, *flags):
    pytest.importorskip("mujoco")
    result = subprocess.run(
        [sys.executable, REPOSITORY / "benchmarks" / script, *flags], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("|")]


def test_random_kills():
    assert [(row[1], row[-1]) for row in table_from("kills.py", "--n_kills=3")[2:]] == [("1", "1")] * 3


def test_random_damage():
    rows = table_from("damage.py", "--n_trials=12")[2:]
    assert [row[2:] for row in rows] == [["3", "0", "0", "0"]] * 3 + [["0", "3", "0", "0"]]


def test_saving_and_growth():
    rows = table_from("overhead.py", "--scale=0.05")
    assert [row[0] for row in rows] == ["Run", "---", "supervised", "compiled", "Hopper"] * 2
