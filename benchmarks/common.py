"""What the benchmarks share: running the real binary, and naming the machine."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path


def traxel_command(config, output_dir, *bindings):
    """Returns the command line for a shipped config. A binding names its parameter of `train` or `train_rl`
    alone, as in "steps=100", or is a whole gin binding."""
    entry_point = "train" if config.startswith("mlp") else "train_rl"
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


def describe_machine():
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "gymnasium"))
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}"


def print_table(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, cells))} |")
