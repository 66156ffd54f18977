"""Checkpoints of each format version, as Traxel wrote them. They are never made again: they must go on opening.

Beside each run, `expected.json` holds inputs and what the code of that day gave for them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import traxel
from tests.support.runs import record_of, small_awr, small_dqn, small_loop, small_ppo
from tests.support.worlds import small_simple
from traxel.trainer.checkpoints.encoding import FORMAT_VERSION

FORMATS = Path(__file__).parent / "formats"
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}


def load_value(path):
    return traxel.load_policy(path).value


RUNS = {
    "loop": (small_loop, traxel.load_model),
    "ppo_compiled": (lambda folder: small_ppo("Pendulum-v1", folder, **NORMALIZED), traxel.load_policy),
    "ppo_host": (lambda folder: small_ppo("FrozenLake-v1", folder), traxel.load_policy),
    "dqn": (lambda folder: small_dqn("CartPole-v1", folder, priority_exponent=0.6, dueling=True), load_value),
    "awr": (lambda folder: small_awr("Pendulum-v1", folder), traxel.load_policy),
    "simple": (lambda folder: small_simple("CartPole-v1", folder, n_world_model_updates=3), load_value),
}


@pytest.mark.smoke
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_loads_and_goes_on(tmp_path, caplog, version, name):
    make, load = RUNS[name]
    folder = shutil.copytree(FORMATS / str(version) / name, tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    assert record_of(folder)["format_version"] == version
    for path in (folder, folder / "snapshots" / "32"):
        np.testing.assert_allclose(load(path)(expected["inputs"]), expected["outputs"], atol=1e-6)
    with make(folder) as trainer:
        assert (trainer.step, "train" in trainer.history.modes) == (32, True)
        trainer.run(16)
    assert "new episodes begin" not in caplog.text
    np.testing.assert_allclose(load(folder)(expected["inputs"]), expected["outputs_at_step_48"], atol=1e-4)
