"""Checks each trainer on the first device that JAX sees, be it a GPU, a TPU or a CPU, and prints its speed.

It needs only Traxel's required packages, and runs from the source tree. The exit status is 1 if a check fails.

- Learns: under default flags, an evaluation reaches the task's bar, which the untrained network does not.
- Agrees: after the first epoch of updates, at the highest precision, the weights differ from a CPU's by a small
  share of the way that they have moved. That run is compiled without optimization, so it rounds otherwise even where
  the device is a CPU.
- Resumes: stopped there and resumed in a new process, a run ends bit for bit like an unbroken one.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
SOURCE = str(HERE.parent / "src")
sys.path.insert(0, SOURCE)

from accelerator_tasks import TASKS  # noqa: E402
from common import describe_machine, print_table  # noqa: E402

MOST_DISAGREEMENT = 0.02


def start(stage, folder, flags, xla_flag="", **variables):
    """Each stage has a process to itself: XLA reads its flags once, and a TPU serves one process at a time."""
    environment = os.environ | variables
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [SOURCE, os.environ.get("PYTHONPATH")]))
    environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {xla_flag}".strip()
    # A cache of its own, so that start-up is cold, and the resume finds its programs as it does under the binaries.
    environment["JAX_COMPILATION_CACHE_DIR"] = str(folder / "cache")
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, HERE / "accelerator_tasks.py", stage, folder, str(flags.seed), *flags.tasks]
    return subprocess.Popen(command, env=environment)


def run_stages(folder, flags):
    precise = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    start("learn", folder, flags).wait()
    with start("reference", folder, flags, "--xla_backend_optimization_level=0", JAX_PLATFORMS="cpu", **precise):
        for stage in ("stop", "resume"):
            start(stage, folder, flags, "--xla_gpu_deterministic_ops=true", **precise).wait()


def results_of(name, folder):
    """A stage that failed has printed why, and left nothing."""
    return {path.parent.name: pickle.loads(path.read_bytes()) for path in folder.glob(f"*/{name}.pkl")}


def judge(learn=None, reference=None, stop=None, resume=None):
    """Returns each check's figure, and whether it passed."""
    checks = dict.fromkeys(["learns", "agrees", "resumes"], ("no result", False))
    if learn:
        figure = "{untrained:.3g} to {score:.3g} (bar {bar})".format(**learn)
        checks["learns"] = figure, learn["untrained"] < learn["bar"] <= learn["score"]
    if reference and stop:
        moved = np.linalg.norm(reference["after"] - reference["before"])
        share = np.linalg.norm(stop["after"] - reference["after"]) / moved if moved else np.inf
        checks["agrees"] = f"{share:.0e}", share <= MOST_DISAGREEMENT
    if stop and resume:
        is_exact = resume["step"] == stop["step"] and resume["state"] == stop["state"]
        checks["resumes"] = "exact" if is_exact else "differs", is_exact
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        run_stages(Path(scratch), flags)
        results = {name: results_of(name, Path(scratch)) for name in flags.tasks}
    rows, devices, n_failures = [], set(), 0
    for name, stages in results.items():
        checks, speeds = judge(**stages).values(), ["", ""]
        n_failures += sum(not passed for _, passed in checks)
        if learned := stages.get("learn"):
            devices.add(learned["device"])
            speeds = [f"{learned['start_up']:.1f} s", f"{learned['speed']:,.0f}"]
        rows.append([name, *(figure if passed else f"FAILED: {figure}" for figure, passed in checks), *speeds])
    print(f"Device: {', '.join(devices) or 'none'}. Host: {describe_machine()}")
    print_table(
        ["Task", "Score, untrained to best", "Distance from the CPU", "Resume", "Start-up", "Steps a second"], rows
    )
    print(f"{n_failures} of {3 * len(rows)} checks failed, in {time.monotonic() - began:.0f} s.")
    sys.exit(n_failures > 0)


if __name__ == "__main__":
    main()
