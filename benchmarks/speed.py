"""Times Traxel and its peers on equal work. They take turns, each in a new process, so drift hits all alike."""

import argparse
import collections
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from common import describe_machine, print_table, run, traxel_command, whole_process

HERE = Path(__file__).parent


def steps_per_second(python, script, *arguments):
    return json.loads(run([python, HERE / script, *map(str, arguments)]).splitlines()[-1])["steps_per_second"]


def measure_round(peers, readings):
    for workload in ("ppo-compiled", "ppo-host"):
        readings[workload].append(steps_per_second(sys.executable, "run_traxel.py", workload))
    readings["rejax"].append(steps_per_second(peers, "run_rejax.py"))
    for n_threads in sorted({1, os.cpu_count()}):
        readings["sb3", n_threads].append(steps_per_second(peers, "run_sb3.py", "throughput", n_threads))
        seconds, memory = whole_process([peers, HERE / "run_sb3.py", "quick-start", str(n_threads)])
        readings["sb3 start", n_threads].append(seconds)
        readings["sb3 memory"].append(memory)
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            command = traxel_command("ppo_cartpole", f"{folder}/{cache}", "random_seed=0")
            seconds, memory = whole_process(command, JAX_COMPILATION_CACHE_DIR=f"{folder}/cache")
            readings[cache].append(seconds)
            readings[f"{cache} memory"].append(memory)


def with_spread(values, unit, scale=1):
    low, middle, high = (f(values) / scale for f in (min, statistics.median, max))
    return f"{middle:.1f}{unit} ({low:.1f} to {high:.1f})"


def report(readings):
    median = statistics.median
    thread_counts = sorted({1, os.cpu_count()})
    sb3 = max((readings["sb3", n] for n in thread_counts), key=median)
    sb3_start = min((readings["sb3 start", n] for n in thread_counts), key=median)
    rows = []
    for workload, peer, theirs in [
        ("ppo-compiled", "SB3", sb3),
        ("ppo-compiled", "Rejax", readings["rejax"]),
        ("ppo-host", "SB3", sb3),
    ]:
        ours = readings[workload]
        rates = [with_spread(values, "k steps/s", 1000) for values in (ours, theirs)]
        rows.append([f"`{workload}`", rates[0], f"{peer}: {rates[1]}", f"{median(ours) / median(theirs):.2f}x"])
    for cache in ("cold", "warm"):
        ours = f"{with_spread(readings[cache], ' s')}, {max(readings[f'{cache} memory']):.0f} MB"
        theirs = f"SB3: {with_spread(sb3_start, ' s')}, {max(readings['sb3 memory']):.0f} MB"
        rows.append([f"`quick-start`, {cache}", ours, theirs, f"{median(sb3_start) / median(readings[cache]):.2f}x"])
    print(describe_machine())
    print_table(["Workload", "Traxel", "Peer", "Speed-up"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of an environment with peers.txt installed")
    parser.add_argument("--n_rounds", type=int, default=3)
    flags = parser.parse_args()
    readings = collections.defaultdict(list)
    for _ in range(flags.n_rounds):
        measure_round(flags.peers, readings)
    report(readings)


if __name__ == "__main__":
    main()
