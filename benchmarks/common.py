"""What the benchmarks share: running the real binary, comparing runs, and reporting."""

import importlib.metadata
import logging
import os
import platform
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

from traxel.cli import shipped
from traxel.trainer.checkpoints.reading import read_checkpoint

logging.getLogger("tensorboard").setLevel(logging.ERROR)  # Its reader notes every resume.


def traxel_command(config, output_dir, *bindings):
    """Returns the command line for a shipped config. A binding names its parameter of `train` or `train_rl`
    alone, as in "steps=100", or is a whole gin binding."""
    entry_point = shipped.command_for(config).replace("-", "_")
    full = [b if "." in b.partition("=")[0] else f"{entry_point}.{b}" for b in bindings]
    return [
        *(sys.executable, "-m", "traxel", entry_point.replace("_", "-")),
        *(f"--config_file={config}", f"--output_dir={output_dir}", *(f"--config={b}" for b in full)),
    ]


def run(command, **options):
    """Returns what a command printed, and ends the benchmark if it failed."""
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Process(NamedTuple):
    """`megabytes` is the peak resident memory of the largest among it and its children.

    `lines` are what it printed, each with the seconds from its launch.
    """

    seconds: float
    megabytes: float
    lines: list[tuple[float, str]]

    @property
    def output(self):
        return "".join(line for _, line in self.lines)


def whole_process(command, **variables):
    start = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    with process.stdout:
        lines = [(time.perf_counter() - start, line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed with status {process.returncode}.")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Process(time.perf_counter() - start, megabytes, lines)


def fingerprint(folder):
    """Returns all that must be the same, to the bit, in two runs: state, history, last and best weights, curves."""
    record = read_checkpoint(folder, with_side_files=True)
    state = {
        name: getattr(record, name)
        for name in ("step", "weights", "model_state", "slots", "extras", "source", "components", "history")
    }
    curves = {}
    for subfolder in {path.parent for path in folder.glob("*/events.out.*")}:
        events = EventAccumulator(str(subfolder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
        for tag in events.Tags()["scalars"]:
            if not re.search("timing/|per.second", tag):
                curves[subfolder.name, tag] = [(point.step, point.value) for point in events.Scalars(tag)]
    for name in (f"snapshots/{record.step}", "checkpoints/best"):
        state[name] = [read_checkpoint(path).weights for path in folder.glob(name)]
    return jax.tree.map(lambda leaf: np.asarray(leaf).tobytes(), state), curves, record.reading.is_fallback


def describe_machine():
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "gymnasium"))
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}"


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in [header, ["---"] * len(header), *rows])


def print_table(header, rows):
    print(table(header, rows))
