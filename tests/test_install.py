"""Traxel works when it is installed away from its checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.runs import REPOSITORY, record_of

pytestmark = pytest.mark.slow


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start(tmp_path, source):
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    shutil.copytree(
        REPOSITORY, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build")
    )
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, checkout, cwd=tmp_path)
        package = next(tmp_path.glob("traxel-*.whl"))
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *arguments, cwd=checkout)
        as_typed = re.search(r'"(traxel\[\w+\] @ git\+file:[^"]+)"', (REPOSITORY / "README.md").read_text())[1]
        package = as_typed.replace("/path/to/traxel", str(checkout))
    run(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    run(venv / "bin/python", "-m", "pip", "install", "--no-deps", package, cwd=tmp_path)
    shutil.rmtree(checkout)
    assert list(venv.glob("lib/*/site-packages/traxel/settings/signatures.pyi"))
    # The dependencies are borrowed from this environment. Its link to the checkout is not: a .pth file is not nested.
    (next(venv.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert Path(run(venv / "bin/python", "-c", "import traxel; print(traxel.__file__)", cwd=tmp_path)).is_relative_to(
        venv
    )
    for command, config in [("train-rl", "ppo_cartpole"), ("train", "mlp_digits")]:
        seed = f"--config={command.replace('-', '_')}.random_seed=0"
        run(venv / "bin/traxel", command, f"--config_file={config}", f"--output_dir=runs/{config}", seed, cwd=tmp_path)
    assert [record_of(tmp_path / "runs" / name)["step"] for name in ("ppo_cartpole", "mlp_digits")] == [99_840, 2000]
